#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace lockstep {

// While a GradientBuffers lives, this thread's backward kernels write weight gradients where `find` says,
// which saves the copy to the flat buffer. The kernels still return the gradients to autograd.
class GradientBuffers {
 public:
  // Find maps a parameter's memory to its gradient buffer, which has the same layout, or to an undefined
  // tensor. It must return each buffer only once, since a tied weight has several gradients.
  using Find = std::function<at::Tensor(const void* parameter)>;

  explicit GradientBuffers(Find find);
  GradientBuffers(const GradientBuffers&) = delete;
  GradientBuffers& operator=(const GradientBuffers&) = delete;
  ~GradientBuffers();

 private:
  Find find_;
  const Find* outer_;
};

// Returns an uninitialised gradient with the shape and strides of `weight`, which must be dense.
at::Tensor empty_gradient_of(const at::Tensor& weight);

}  // namespace lockstep
