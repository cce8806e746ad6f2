#pragma once

#include "worker/graph/loss_terms.h"
#include "worker/step/graph_learner.h"
#include "worker/step/task.h"

namespace lockstep {

// The loss that an imported model computes itself, as that of the whole global batch or evaluation split.
class ModelLoss {
 public:
  // The model's inputs, of a batch's fields.
  using Inputs = std::function<Tensors(const Batch& batch)>;

  // Rewrites the graphs of `model`, whose prediction, if it is kept, then is the evaluation graph's last
  // output.
  ModelLoss(Model& model, LossExtras in_evaluation);

  bool hides_a_term() const { return training_.hides_a_term; }
  bool counts_by_chance() const { return counts_by_chance_; }
  void train(Step& step, GraphLearner& learner, const Inputs& inputs_of) const;

  // As Task's.
  bool may_lack_labels() const { return needs_labels() && !counts_by_chance_ && !counts_by_weights_; }
  static bool lacks_labels(const GraphLearner& learner, const Tensors& inputs);

  // From the evaluation graph's outputs: the terms that add up over samples, and sums() scalars for the rest.
  at::Tensor summed_over_samples(const Tensors& outputs, std::int64_t samples) const;
  Tensors other_sums(const Tensors& outputs) const;
  std::size_t sums() const;
  // From those sums over a whole split: the rest of the mean loss, and the metrics of its labels.
  double mean_of_the_rest(std::span<const double> sums) const;
  void report(std::span<const double> sums, Evaluation& evaluation) const;

 private:
  bool needs_labels() const;

  SplitLoss training_;  // these two without their graphs
  SplitLoss evaluation_;
  bool counts_by_chance_ = false;
  bool counts_by_weights_ = false;
};

}  // namespace lockstep
