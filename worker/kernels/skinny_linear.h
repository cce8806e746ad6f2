#pragma once

#include <ATen/core/Tensor.h>

// A linear layer with large weights and few samples. A matrix library would first copy the weights into its
// own layout, which then costs half as much as the product; this reads them once, where they lie.
namespace lockstep {

// `input` is [N, K] and `weight` a contiguous [O, K], both float32 or both float64.
bool suits_skinny_linear(const at::Tensor& input, const at::Tensor& weight);
// Without a bias. K must be a multiple of 16.
at::Tensor skinny_linear(const at::Tensor& input, const at::Tensor& weight);

}  // namespace lockstep
