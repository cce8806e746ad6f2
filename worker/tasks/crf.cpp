#include "worker/tasks/crf.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include <cmath>

namespace lockstep {

// A true path's score is the same sum over paths with every other tag forbidden, so one recursion does both.
at::Tensor Crf::negative_log_likelihood(const at::Tensor& emissions, const at::Tensor& tags,
                                        const at::Tensor& present) const {
  const at::Tensor wanted = tags.unsqueeze(2);
  const at::Tensor forbidden =
      wanted.ne(at::arange(emissions.size(2), tags.options())).logical_and(wanted >= 0);
  const Tensors words = at::cat({emissions, emissions.masked_fill(forbidden, -INFINITY)}).unbind(1);
  const Tensors goes_on = at::cat({present, present}).unsqueeze(2).unbind(1);

  at::Tensor scores = start + words[0];
  for (std::size_t t = 1; t < words.size(); ++t)
    scores = at::where(goes_on[t], (scores.unsqueeze(2) + transitions).logsumexp(1) + words[t], scores);
  const at::Tensor totals = (scores + end).logsumexp(1).unflatten(0, {2, tags.size(0)});
  return (totals[0] - totals[1]).sum();
}

at::Tensor Crf::best_paths(const at::Tensor& emissions, const at::Tensor& present) const {
  const Tensors words = emissions.unbind(1);
  const Tensors goes_on = present.unsqueeze(2).unbind(1);
  Tensors came_from(words.size());
  at::Tensor scores = start + words[0];
  for (std::size_t t = 1; t < words.size(); ++t) {
    const auto [best, before] = (scores.unsqueeze(2) + transitions).max(1);
    scores = at::where(goes_on[t], best + words[t], scores);
    came_from[t] = before;
  }

  Tensors path(words.size());
  path.back() = (scores + end).argmax(1, /*keepdim=*/true);
  for (std::size_t t = words.size() - 1; t > 0; --t)
    path[t - 1] = at::where(goes_on[t], came_from[t].gather(1, path[t]), path[t]);
  return at::cat(path, 1);
}

}  // namespace lockstep
