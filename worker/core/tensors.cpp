#include "worker/core/tensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/input_file.h"

namespace lockstep {
namespace {

// These types are in the order of Element.
constexpr std::array kScalarTypes{at::kBool,  at::kByte,   at::kUInt16,        at::kUInt32,     at::kChar,
                                  at::kShort, at::kInt,    at::kLong,          at::kHalf,       at::kBFloat16,
                                  at::kFloat, at::kDouble, at::kFloat8_e4m3fn, at::kFloat8_e5m2};

constexpr std::int64_t kSliceBytes = std::int64_t{4} << 20;

// Cuts the tensor into one or more consecutive parts in row-major order.
Tensors slices_of(const at::Tensor& tensor) {
  const std::int64_t most = kSliceBytes / tensor.element_size();
  if (tensor.numel() <= most) return {tensor};
  if (tensor.is_contiguous()) return tensor.view(-1).split(most);
  return tensor.split(std::max<std::int64_t>(1, most * tensor.size(0) / tensor.numel()));
}

}  // namespace

at::ScalarType scalar_type(Element type) { return kScalarTypes[static_cast<int>(type)]; }

std::optional<Element> element_of(at::ScalarType type) {
  const auto* found = std::ranges::find(kScalarTypes, type);
  if (found == kScalarTypes.end()) return std::nullopt;
  return static_cast<Element>(found - kScalarTypes.begin());
}

at::Tensor to_tensor(const Array& array) {
  if (count_elements(array.shape) == 0) return at::empty(array.shape, scalar_type(array.type));
  std::int64_t span = 1;
  for (std::size_t i = 0; i < array.shape.size(); ++i) span += (array.shape[i] - 1) * array.strides[i];
  const at::Tensor storage = at::empty({span}, scalar_type(array.type));
  std::memcpy(storage.data_ptr(), array.bytes.data(), storage.nbytes());
  return storage.as_strided(array.shape, array.strides);
}

at::Tensor read_only_tensor(const Array& array) {
  char* start = const_cast<char*>(array.bytes.data());
  if (count_elements(array.shape) == 0 || reinterpret_cast<std::uintptr_t>(start) % size_of(array.type) != 0)
    return to_tensor(array);
  return at::from_blob(
      start, array.shape, array.strides, [owner = array.owner](void*) {}, scalar_type(array.type));
}

void copy_array(const Array& array, const at::Tensor& target) {
  if (array.strides != row_major_strides(array.shape)) {
    target.copy_(read_only_tensor(array));
    return drop_pages({array.bytes, array.owner});
  }
  std::string_view rest = array.bytes;
  for (const at::Tensor& slice : slices_of(target)) {
    const Shape shape = slice.sizes().vec();
    const std::string_view bytes = rest.substr(0, slice.numel() * size_of(array.type));
    slice.copy_(read_only_tensor({array.type, shape, row_major_strides(shape), bytes}));
    drop_pages({bytes, array.owner});
    rest.remove_prefix(bytes.size());
  }
}

void stream_bytes(const at::Tensor& tensor, const ByteSink& sink) {
  for (const at::Tensor& slice : slices_of(tensor)) sink(bytes_of(slice.cpu().contiguous()));
}

at::Tensor upcast(const at::Tensor& tensor) {
  return tensor.is_floating_point() && tensor.element_size() < 4 ? tensor.to(at::kFloat) : tensor;
}

Tensors rows_of(const Tensors& batch, std::int64_t begin, std::int64_t count) {
  Tensors rows;
  for (const at::Tensor& field : batch) rows.push_back(field.narrow(0, begin, count));
  return rows;
}

at::Tensor tensor_over(const std::shared_ptr<void>& memory, at::IntArrayRef shape, at::ScalarType type,
                       at::Device where) {
  const auto options = at::TensorOptions(type).device(where);
  if (c10::multiply_integers(shape) == 0)
    return at::empty(shape, options);  // An empty tensor may have no address to ask CUDA about.
  return at::from_blob(memory.get(), shape, [memory](void*) {}, options);
}

at::Tensor copy_to_device(std::span<const std::byte> bytes, at::Device where) {
  const at::Tensor host = at::empty({std::ssize(bytes)}, at::kByte);
  if (!bytes.empty()) std::memcpy(host.data_ptr(), bytes.data(), bytes.size());
  return host.to(where);
}

}  // namespace lockstep
