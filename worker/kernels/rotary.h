#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

// Computes the rotary embedding, x * cos + cat(-second half of x, first half) * sin, on any device and
// without its five temporaries. The tables broadcast to x, whose last dimension is even.
at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);

}  // namespace lockstep
