#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

// Whether Lockstep's kernels take these, of which the first is defined: on a CPU with AVX2 or wider, not
// empty, and all float32 or all float64.
bool suits_native_kernels(at::TensorList tensors);

struct ProductOptions {
  bool accumulates = false;
  at::Tensor bias;       // for each column, unless it accumulates
  at::Tensor left_sums;  // gains the sum of each row of `left`
};

// out = left x right, on all of the rank's threads and without autograd. The rows or the columns of `out` are
// contiguous.
void multiply_into(const at::Tensor& out, const at::Tensor& left, const at::Tensor& right,
                   const ProductOptions& options = {});

// Calls `action` with a float or a double, as `tensor` has.
decltype(auto) with_element_type(const at::Tensor& tensor, const auto& action) {
  return tensor.scalar_type() == at::kDouble ? action(0.0) : action(0.0F);
}

}  // namespace lockstep
