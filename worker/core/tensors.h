#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "base/array.h"
#include "collectives/communicator.h"

namespace lockstep {

using Tensors = std::vector<at::Tensor>;

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};
using NamedTensors = std::vector<NamedTensor>;

at::ScalarType scalar_type(Element type);
std::optional<Element> element_of(at::ScalarType type);
// A host copy, since nothing aligns an array within its file.
at::Tensor to_tensor(const Array& array);

// The same rows of each field.
Tensors rows_of(const Tensors& batch, std::int64_t begin, std::int64_t count);

// A tensor over `memory`, which it keeps alive.
at::Tensor tensor_over(const std::shared_ptr<void>& memory, at::IntArrayRef shape, at::ScalarType type,
                       at::Device where);

at::Tensor copy_to_device(std::span<const std::byte> bytes, at::Device where);

// `tensor` must be contiguous. Types that no back end can add travel as bytes.
inline Buffer buffer_of(const at::Tensor& tensor) {
  const auto count = static_cast<std::size_t>(tensor.numel());
  switch (tensor.scalar_type()) {
    case at::kFloat: return {tensor.data_ptr(), count, DataType::kFloat32};
    case at::kDouble: return {tensor.data_ptr(), count, DataType::kFloat64};
    case at::kLong: return {tensor.data_ptr(), count, DataType::kInt64};
    default: return {tensor.data_ptr(), tensor.nbytes(), DataType::kByte};
  }
}

// `tensor` must be contiguous and on the host.
inline std::string_view bytes_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

}  // namespace lockstep
