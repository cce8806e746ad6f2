#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

// Returns whether the native kernels take these tensors: they must be on a CPU with AVX2 or wider, not empty,
// and all float32 or all float64. The first tensor must be defined.
bool suits_native_kernels(at::TensorList tensors);

struct ProductOptions {
  bool accumulates = false;
  at::Tensor bias;       // The bias has a value per column, and is ignored with `accumulates`.
  at::Tensor left_sums;  // The sum of each row of `left` is added to this tensor.
};

// Computes out = left x right on all of the rank's threads, without autograd. The rows or the columns of
// `out` must be contiguous.
void multiply_into(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right,
                   const ProductOptions& options = {});

// Calls `action` with a float or a double, to match the type of `tensor`.
decltype(auto) with_element_type(const at::Tensor& tensor, const auto& action) {
  return tensor.scalar_type() == at::kDouble ? action(0.0) : action(0.0F);
}

}  // namespace lockstep
