#include "worker/tensors.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <cstring>

namespace lockstep {

Tensors rows_of(const Tensors& batch, std::int64_t begin, std::int64_t count) {
  Tensors rows;
  for (const at::Tensor& field : batch) rows.push_back(field.narrow(0, begin, count));
  return rows;
}

at::Tensor tensor_over(const std::shared_ptr<void>& memory, at::IntArrayRef shape, at::ScalarType type,
                       at::Device where) {
  const auto options = at::TensorOptions(type).device(where);
  if (c10::multiply_integers(shape) == 0)
    return at::empty(shape, options);  // there may be no address to ask CUDA about
  return at::from_blob(memory.get(), shape, [memory](void*) {}, options);
}

at::Tensor copy_to_device(std::span<const std::byte> bytes, at::Device where) {
  const at::Tensor host = at::empty({std::ssize(bytes)}, at::kByte);
  if (!bytes.empty()) std::memcpy(host.data_ptr(), bytes.data(), bytes.size());
  return host.to(where);
}

}  // namespace lockstep
