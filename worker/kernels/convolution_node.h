#pragma once

#include "worker/kernels/convolution.h"

// The channels-last convolution methods share this autograd node.
namespace lockstep {

// A gradient is undefined if it is not needed. The bias's starts as zeros, and the others are uninitialised.
struct ConvolutionGradients {
  at::Tensor input;
  at::Tensor weight;
  at::Tensor bias;  // The bias's gradient is defined only if the weight's is too.
};

// All 4-dimensional tensors have their channels last. In backward, the convolution has no bias, and its input
// has only a shape unless the weight needs a gradient.
struct ConvolutionMethod {
  void (*forward)(const Convolution& convolution, const at::Tensor& output);
  void (*backward)(const Convolution& convolution, const at::Tensor& of_output,
                   const ConvolutionGradients& gradients);
};

at::Tensor convolve_by(ConvolutionMethod method, Convolution convolution, at::IntArrayRef output_shape);

inline std::array<std::int64_t, 4> output_shape_of(const Convolution& c) {
  return {c.input.size(0), c.weight.size(0), c.output_size(0), c.output_size(1)};
}

}  // namespace lockstep
