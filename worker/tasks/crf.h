#pragma once

#include "worker/core/tensors.h"

namespace lockstep {

// A Crf is a linear-chain conditional random field. A path's score is the sum of its tags' emissions [N, T,
// K], of the transitions between them, and of its start and end. `present` [N, T] is true up to each
// sentence's end.
struct Crf {
  at::Tensor transitions;  // [from, to]
  at::Tensor start;
  at::Tensor end;

  // Returns the sum over the sentences. A negative tag stands for any tag.
  at::Tensor negative_log_likelihood(const at::Tensor& emissions, const at::Tensor& tags,
                                     const at::Tensor& present) const;
  // Returns the best tags, [N, T], by Viterbi's algorithm.
  at::Tensor best_paths(const at::Tensor& emissions, const at::Tensor& present) const;
};

}  // namespace lockstep
