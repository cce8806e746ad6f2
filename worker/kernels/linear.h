#pragma once

#include "worker/core/tensors.h"

namespace lockstep {

struct LinearLayer {
  at::Tensor weight;  // [O, K]
  at::Tensor bias;    // The bias may be undefined.
};

bool suits_linear(const at::Tensor& input, const LinearLayer& layer);

// Runs layers that read the same input [..., K], as the Q, K and V projections do. They form one autograd
// node, so each accumulates its part of the input's gradient within its matrix product.
Tensors linears(const at::Tensor& input, const std::vector<LinearLayer>& layers);

}  // namespace lockstep
