#pragma once

#include <ATen/core/Tensor.h>

// This kernel runs a linear layer with large weights and few samples. It reads the weights once, in place. A
// matrix library would first repack them, which at these sizes costs half as much as the product.
namespace lockstep {

// `input` is [N, K] and `weight` a contiguous [O, K], both float32 or both float64.
bool suits_skinny_linear(const at::Tensor& input, const at::Tensor& weight);
// Computes the layer without a bias. K must be a multiple of 16.
at::Tensor skinny_linear(const at::Tensor& input, const at::Tensor& weight);

}  // namespace lockstep
