#include "worker/kernels/rotary.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <torch/csrc/autograd/custom_function.h>

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The transpose, which gives the gradient, has each half's sine and sign on the other half.
at::Tensor rotated(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin, bool transposed) {
  at::Tensor result = x * cos;
  const auto to = result.chunk(2, -1);
  const auto from = x.chunk(2, -1);
  const auto sines = sin.chunk(2, -1);
  to[0].addcmul_(from[1], sines[transposed ? 1 : 0], transposed ? 1 : -1);
  to[1].addcmul_(from[0], sines[transposed ? 0 : 1], transposed ? -1 : 1);
  return result;
}

class Rotation : public torch::autograd::Function<Rotation> {
 public:
  static at::Tensor forward(AutogradContext* autograd, const at::Tensor& x, const at::Tensor& cos,
                            const at::Tensor& sin) {
    autograd->save_for_backward({cos, sin});
    return rotated(x, cos, sin, /*transposed=*/false);
  }

  static variable_list backward(AutogradContext* autograd, const variable_list& gradients) {
    const variable_list tables = autograd->get_saved_variables();
    return {rotated(gradients[0], tables[0], tables[1], /*transposed=*/true), {}, {}};
  }
};

}  // namespace

at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin) {
  const bool fixed_tables = !cos.requires_grad() && !sin.requires_grad() && cos.sizes() == sin.sizes() &&
                            cos.dtype() == sin.dtype() && sin.dim() > 0 && sin.size(-1) == x.size(-1);
  if (fixed_tables) return Rotation::apply(x, cos, sin);
  const auto halves = x.chunk(2, -1);
  return (x * cos) + (at::cat({-halves[1], halves[0]}, -1) * sin);
}

}  // namespace lockstep
