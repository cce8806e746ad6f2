#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace lockstep {

// While it lives, the kernels of this thread's backward write weights' gradients where `find` says, which
// spares the copy to the flat buffer. They still return them to autograd.
class GradientBuffers {
 public:
  // From a parameter's memory to that of its gradient, which has the same layout, or to an undefined tensor.
  // It must give each only once, since a tied weight has several gradients.
  using Find = std::function<at::Tensor(const void* parameter)>;

  explicit GradientBuffers(Find find);
  GradientBuffers(const GradientBuffers&) = delete;
  GradientBuffers& operator=(const GradientBuffers&) = delete;
  ~GradientBuffers();

 private:
  Find find_;
  const Find* outer_;
};

// Uninitialised, with the shape and strides of `weight`, which must be dense.
at::Tensor empty_gradient_of(const at::Tensor& weight);

}  // namespace lockstep
