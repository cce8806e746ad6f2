#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/array.h"

namespace lockstep {

using Tensors = std::vector<at::Tensor>;

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};
using NamedTensors = std::vector<NamedTensor>;
using Arrays = std::map<std::string, Array>;
using ByteSink = std::function<void(std::string_view)>;

at::ScalarType scalar_type(Element type);
std::optional<Element> element_of(at::ScalarType type);
// A host copy, since nothing aligns an array within its file.
at::Tensor to_tensor(const Array& array);
// The same for reading only, which spares the copy if the array is aligned.
at::Tensor read_only_tensor(const Array& array);

// These two go a slice at a time, and so take little memory whatever the tensor's size.

// Converts to the type, strides and device of `target`. A mapped file's pages are dropped behind it.
void copy_array(const Array& array, const at::Tensor& target);
// In row-major order, from any device.
void stream_bytes(const at::Tensor& tensor, const ByteSink& sink);

// A floating tensor in 32 bits or more, since a sum over a large batch can overflow 16.
at::Tensor upcast(const at::Tensor& tensor);

// A batch's mask that hides nothing comes as one element, 1, that is expanded. So the host can tell without
// waiting for the device.
inline bool is_expanded_one(const at::Tensor& mask) {
  return mask.dim() > 0 && std::ranges::count(mask.strides(), 0) == mask.dim();
}

// The same rows of each field.
Tensors rows_of(const Tensors& batch, std::int64_t begin, std::int64_t count);

// A tensor over `memory`, which it keeps alive.
at::Tensor tensor_over(const std::shared_ptr<void>& memory, at::IntArrayRef shape, at::ScalarType type,
                       at::Device where);

at::Tensor copy_to_device(std::span<const std::byte> bytes, at::Device where);

// `tensor` must be contiguous and on the host.
inline std::string_view bytes_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

}  // namespace lockstep
