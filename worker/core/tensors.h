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
// Returns a copy on the host, since an array need not be aligned within its file.
at::Tensor to_tensor(const Array& array);
// Returns a host tensor that must not be written to. It copies the array only if that is misaligned.
at::Tensor read_only_tensor(const Array& array);

// copy_array() and stream_bytes() work a slice at a time, so they take little memory for any tensor.

// Copies `array` into `target`, of any type, strides and device, and drops the mapped pages that it has read.
void copy_array(const Array& array, const at::Tensor& target);
// Passes the tensor's bytes to `sink` in row-major order, from any device.
void stream_bytes(const at::Tensor& tensor, const ByteSink& sink);

// Widens a floating tensor to at least 32 bits, since a sum over a large batch can overflow 16.
at::Tensor upcast(const at::Tensor& tensor);

// Returns whether `mask` is a single 1, expanded. A batch's mask that hides nothing has that form, so that
// the host can tell without waiting for the device.
inline bool is_expanded_one(const at::Tensor& mask) {
  return mask.dim() > 0 && std::ranges::count(mask.strides(), 0) == mask.dim();
}

// Returns the same rows of each field.
Tensors rows_of(const Tensors& batch, std::int64_t begin, std::int64_t count);

// Returns a tensor that views `memory` and keeps it alive.
at::Tensor tensor_over(const std::shared_ptr<void>& memory, at::IntArrayRef shape, at::ScalarType type,
                       at::Device where);

at::Tensor copy_to_device(std::span<const std::byte> bytes, at::Device where);

// `tensor` must be contiguous and on the host.
inline std::string_view bytes_of(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

}  // namespace lockstep
