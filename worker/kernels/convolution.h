#pragma once

#include <ATen/core/Tensor.h>

#include <array>

// Lockstep's own convolutions for the CPU, in float32 and float64. Each is one node to autograd.
namespace lockstep {

struct Convolution {
  using Pair = std::array<std::int64_t, 2>;

  at::Tensor input;   // [N, C, H, W]
  at::Tensor weight;  // [O, C, kH, kW]
  at::Tensor bias;    // may be undefined
  Pair stride{1, 1};
  Pair padding{0, 0};
  Pair dilation{1, 1};

  std::int64_t output_size(int axis) const {
    const std::int64_t reach = (dilation[axis] * (weight.size(2 + axis) - 1)) + 1;
    const std::int64_t slack = input.size(2 + axis) + (2 * padding[axis]) - reach;
    return slack < 0 ? 0 : (slack / stride[axis]) + 1;
  }
};

// What follows a convolution, and can be done while its result is in the cache.
struct Epilogue {
  bool pool = false;  // the maximum of 2x2, with stride 2
  bool relu = false;
};

// Any geometry. The `suits` functions say where each beats LibTorch, from the shapes and the processor alone.
bool suits_few_channels(const Convolution& convolution);
at::Tensor convolve_few_channels(const Convolution& convolution, Epilogue epilogue, at::MemoryFormat format);

// For 3x3 with stride 1, and channels in multiples of 16. The result has its channels last.
bool suits_winograd(const Convolution& convolution);
at::Tensor convolve_winograd(const Convolution& convolution);

// These take any geometry, and their results have the channels last.

// As a matrix product of the weights with each output's patch of pixels. For 1x1, those are the input itself.
bool suits_patches(const Convolution& convolution);
at::Tensor convolve_patches(const Convolution& convolution);
// The same, transposed: the weight is [C, O, kH, kW], and the result has that height and width.
at::Tensor convolve_transposed(const Convolution& convolution, Convolution::Pair output_size);
// With a group for each channel: the weight is [C, 1, kH, kW].
bool suits_depthwise(const Convolution& convolution);
at::Tensor convolve_depthwise(const Convolution& convolution);

}  // namespace lockstep
