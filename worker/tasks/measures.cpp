#include "worker/tasks/measures.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>

#include "loader/dataset.h"

namespace lockstep {

at::Tensor summed_cross_entropy(const at::Tensor& logits, const at::Tensor& labels, double smoothing) {
  return at::cross_entropy_loss(logits.flatten(0, -2), labels.flatten(), /*weight=*/{}, at::Reduction::Sum,
                                kNoTarget, smoothing);
}

at::Tensor samples_in(const Batch& batch) { return batch[0].new_full({}, batch[0].size(0), at::kDouble); }

at::Tensor joined(const Tensors& sums) {
  Tensors parts;
  for (const at::Tensor& sum : sums) parts.push_back(sum.to(sums[0].device(), at::kDouble).flatten());
  return at::cat(parts);
}

Evaluation evaluation_of_loss(double summed_loss, double count) {
  const double mean = summed_loss / count;
  Evaluation evaluation{
      .metrics = {{"loss", mean, Goal::kLower}, {"count", static_cast<std::int64_t>(count)}},
      .summary = fmt::format("test loss {:.4f}", mean)};
  evaluation.rank_by("loss");
  return evaluation;
}

void add_accuracy(Evaluation& evaluation, double correct, double count) {
  const double accuracy = 100 * correct / count;
  evaluation.metrics.push_back({"correct", static_cast<std::int64_t>(correct), Goal::kHigher});
  evaluation.metrics.push_back({"accuracy", accuracy, Goal::kHigher});
  evaluation.rank_by("accuracy");
  evaluation.summary += fmt::format("  correct {:.0f}/{:.0f} ({:.2f}%)", correct, count, accuracy);
  evaluation.accuracy = accuracy;
}

}  // namespace lockstep
