#pragma once

#include <ATen/core/Tensor.h>

#include <array>

// This file declares the native CPU convolutions, in float32 and float64. Each is one autograd node.
namespace lockstep {

struct Convolution {
  using Pair = std::array<std::int64_t, 2>;

  at::Tensor input;   // [N, C, H, W]
  at::Tensor weight;  // [O, C, kH, kW]
  at::Tensor bias;    // The bias may be undefined.
  Pair stride{1, 1};
  Pair padding{0, 0};
  Pair dilation{1, 1};

  std::int64_t output_size(int axis) const {
    const std::int64_t reach = (dilation[axis] * (weight.size(2 + axis) - 1)) + 1;
    const std::int64_t slack = input.size(2 + axis) + (2 * padding[axis]) - reach;
    return slack < 0 ? 0 : (slack / stride[axis]) + 1;
  }
};

// An Epilogue lists the operators after a convolution that can run while its result is in the cache.
struct Epilogue {
  bool pool = false;  // 2x2 max-pool with stride 2
  bool relu = false;
};

// Each `suits` function says, from shapes and processor alone, whether its method beats LibTorch. The
// few-channels method takes any geometry.
bool suits_few_channels(const Convolution& convolution);
at::Tensor convolve_few_channels(const Convolution& convolution, Epilogue epilogue, at::MemoryFormat format);

// Winograd's method takes 3x3 kernels with stride 1, and channels in multiples of 16. It gives channels last.
bool suits_winograd(const Convolution& convolution);
at::Tensor convolve_winograd(const Convolution& convolution);

// The methods below take any geometry, and their results are channels last.

// The im2col method multiplies the weights with each output's patch. For 1x1, the patches are the input.
bool suits_patches(const Convolution& convolution);
at::Tensor convolve_patches(const Convolution& convolution);
// Runs a transposed convolution by patches. The weight is [C, O, kH, kW], and `output_size` is {H, W}.
at::Tensor convolve_transposed(const Convolution& convolution, Convolution::Pair output_size);
// A depthwise convolution has a group for each channel, so its weight is [C, 1, kH, kW].
bool suits_depthwise(const Convolution& convolution);
at::Tensor convolve_depthwise(const Convolution& convolution);

}  // namespace lockstep
