#pragma once

#include "worker/step/graph_learner.h"
#include "worker/step/task.h"
#include "worker/tasks/sources.h"

namespace lockstep {

// A OneModelTask has one model and one loss, on any data set. A subclass says what those are and what to
// measure, and this class handles ranks, micro-batches and the members of an array.
class OneModelTask : public Task {
 public:
  const Dataset& dataset(Split split) const override { return *datasets_.at(split); }
  std::vector<Learner*> learners() override { return {learner_.get()}; }
  void train(Step& step) override;
  // The task is thread-safe because it calls only const methods of a subclass.
  bool is_thread_safe() const override { return true; }
  at::Tensor evaluate(const Batch& batch, Split split) override;
  std::size_t evaluation_sums() const override { return 2 + measures(); }
  Evaluation summarise(std::span<const double> sums) const override;

 protected:
  explicit OneModelTask(const Context& context) : context_(context) {}
  // A subclass's constructor calls start() last, since the model's size depends on the data.
  void start(Datasets datasets, const Model& model);

  const Context& context() const { return context_; }
  GraphLearner& learner() const { return *learner_; }
  // Does what evaluate() does, and shows each member's outputs to `observe`.
  at::Tensor evaluate_observing(const Batch& batch, Split split,
                                const std::function<void(const Tensors&)>& observe) const;

  virtual Tensors model_inputs(const Batch& batch, Split split) const = 0;
  // Returns the loss's denominator in this batch, such as its tokens. An undefined tensor means its samples.
  virtual at::Tensor count(const Batch& /*batch*/) const { return {}; }
  // Returns the loss, summed over what count() counts.
  virtual at::Tensor summed_loss(const Tensors& outputs, const Batch& batch, bool training) const = 0;
  // Runs forward in training, and returns the summed loss of each member of a vmap chunk.
  virtual Tensors summed_training_losses(const Batch& batch, int chunk) const;

  // Returns tensors that add up over batches, with as many numbers in all as measures() says.
  virtual Tensors summed_measures(const Tensors& /*outputs*/, const Batch& /*batch*/) const { return {}; }
  virtual std::size_t measures() const { return 0; }
  // Adds metrics to an evaluation, which has the loss already. `sums` and `count` are of the whole split.
  virtual void report(std::span<const double> /*sums*/, double /*count*/, Evaluation& /*evaluation*/) const {}

 private:
  const Context& context_;
  Datasets datasets_;
  std::unique_ptr<GraphLearner> learner_;
};

}  // namespace lockstep
