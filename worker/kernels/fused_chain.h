#pragma once

#include <memory>

#include "worker/kernels/moments.h"

// A FusedChain runs element-wise operators, which may begin with a normalisation, as one autograd node.
// Backward recomputes the chain from its inputs, so no intermediate value is saved.
namespace lockstep {

class FusedChain : public std::enable_shared_from_this<FusedChain> {
 public:
  // `result` maps a term for each input to the chain's result. With `normalises`, the first term is the first
  // input minus its mean, divided by its standard deviation.
  FusedChain(std::size_t inputs, bool normalises,
             const std::function<Term(const std::vector<Term>&)>& result);

  // The inputs must suit evaluate(). The result has the shape and the layout of `inputs[like]`.
  at::Tensor operator()(const Tensors& inputs, std::size_t like, const Statistics& statistics = {}) const;

 private:
  class Function;

  // The formula's inputs are the chain's inputs, the mean, 1 / std, and the result's gradient.
  Formula formula_;
  bool normalises_;
  bool draws_ = false;
  int result_ = 0;
  std::vector<int> gradients_;  // Each input has a gradient step, which is taken after any normalisation.
  int correlation_ = 0;         // This step is gradients_[0] x the normalised input.
  int scaled_gradient_ = 0;     // This step is gradients_[0] x scale, the gradient under fixed statistics.
};

}  // namespace lockstep
