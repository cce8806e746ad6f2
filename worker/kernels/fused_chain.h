#pragma once

#include <memory>

#include "worker/kernels/moments.h"

// A chain of element-wise operators, which may begin with a normalisation, as one node to autograd. Backward
// computes the chain again from its inputs, so nothing within it is kept.
namespace lockstep {

class FusedChain : public std::enable_shared_from_this<FusedChain> {
 public:
  // `result` gets a term for each input, and gives the chain's. With `normalises`, the first term is the
  // first input less its mean, and over its standard deviation.
  FusedChain(std::size_t inputs, bool normalises,
             const std::function<Term(const std::vector<Term>&)>& result);

  // The inputs are as evaluate() takes them. The result has the shape and the layout of number `like`.
  at::Tensor operator()(const Tensors& inputs, std::size_t like, const Statistics& statistics = {}) const;

 private:
  class Function;

  // Its inputs are the chain's, then the mean and 1 / deviation, then the result's gradient.
  Formula formula_;
  bool normalises_;
  bool draws_ = false;
  int result_ = 0;
  std::vector<int> gradients_;  // by input; a normalisation's is that of its normalised input
  int correlation_ = 0;         // that gradient, times the normalised input
  int scaled_gradient_ = 0;     // and times the scale: the input's, if the statistics are fixed
};

}  // namespace lockstep
