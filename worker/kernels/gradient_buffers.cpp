#include "worker/kernels/gradient_buffers.h"

#include <ATen/ops/empty_like.h>

#include <utility>

namespace lockstep {
namespace {

thread_local const GradientBuffers::Find* find_buffer = nullptr;

}  // namespace

GradientBuffers::GradientBuffers(Find find)
    : find_(std::move(find)), outer_(std::exchange(find_buffer, &find_)) {}

GradientBuffers::~GradientBuffers() { find_buffer = outer_; }

at::Tensor empty_gradient_of(const at::Tensor& weight) {
  const at::Tensor buffer = find_buffer != nullptr ? (*find_buffer)(weight.const_data_ptr()) : at::Tensor();
  // A slice of a parameter may start at the parameter's address, so the sizes must match too.
  if (!buffer.defined() || buffer.numel() != weight.numel()) return at::empty_like(weight);
  return buffer.as_strided(weight.sizes(), weight.strides());
}

}  // namespace lockstep
