#pragma once

#include "worker/core/tensors.h"

namespace lockstep {

struct LinearLayer {
  at::Tensor weight;  // [O, K]
  at::Tensor bias;    // may be undefined
};

bool suits_linear(const at::Tensor& input, const LinearLayer& layer);

// Layers that read one input [..., K], as those for Q, K and V do. They are one node to autograd, so each
// adds its part of the input's gradient within its product.
Tensors linears(const at::Tensor& input, const std::vector<LinearLayer>& layers);

}  // namespace lockstep
