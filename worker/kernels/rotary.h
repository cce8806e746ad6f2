#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

// The rotary embedding, x x cos + cat(-second half of x, first half) x sin, without its five temporaries. On
// any device. The tables broadcast to x, whose last dimension is even.
at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin);

}  // namespace lockstep
