#pragma once

#include "worker/graph/loss_terms.h"
#include "worker/step/graph_learner.h"
#include "worker/step/task.h"

namespace lockstep {

// A ModelLoss turns the loss that an imported model computes into that of the whole global batch or split.
class ModelLoss {
 public:
  // An Inputs function makes the model's inputs from a batch's fields.
  using Inputs = std::function<Tensors(const Batch& batch)>;

  // Rewrites the graphs of `model`. A prediction that is kept becomes the evaluation graph's last output.
  ModelLoss(Model& model, LossExtras in_evaluation);

  bool hides_a_term() const { return training_.hides_a_term; }
  bool counts_by_chance() const { return counts_by_chance_; }
  void train(Step& step, GraphLearner& learner, const Inputs& inputs_of) const;

  // These two implement the Task methods of the same names.
  bool may_lack_labels() const { return needs_labels() && !counts_by_chance_ && !counts_by_weights_; }
  static bool lacks_labels(const GraphLearner& learner, const Tensors& inputs);

  // These two split the evaluation outputs into the terms that add up over samples, and sums() others.
  at::Tensor summed_over_samples(const Tensors& outputs, std::int64_t samples) const;
  Tensors other_sums(const Tensors& outputs) const;
  std::size_t sums() const;
  // These two take a split's other_sums(), and give the rest of the mean loss and the labels' metrics.
  double mean_of_the_rest(std::span<const double> sums) const;
  void report(std::span<const double> sums, Evaluation& evaluation) const;

 private:
  bool needs_labels() const;

  SplitLoss training_;  // The constructor moves both losses' graphs into the model.
  SplitLoss evaluation_;
  bool counts_by_chance_ = false;
  bool counts_by_weights_ = false;
};

}  // namespace lockstep
