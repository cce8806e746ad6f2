#pragma once

#include "worker/tasks/input.h"
#include "worker/tasks/task.h"

namespace lockstep {

// A task with one model, on the configured data. A subclass says what the loss is and what to measure; ranks,
// micro-batches and the members of an array are handled here.
class ModelTask : public Task {
 public:
  const Dataset& dataset(Split split) const override { return input_.dataset(split); }
  std::vector<Learner*> learners() override { return {&learner_}; }
  void train(Step& step) override;
  at::Tensor evaluate(const Tensors& batch, Split split) override;
  std::size_t evaluation_sums() const override { return 2 + measures(); }
  Evaluation summarise(std::span<const double> sums) const override;
  std::vector<std::string> class_names() const override { return input_.class_names(); }

 protected:
  // A built-in model gets an output per class, or per number of the target.
  ModelTask(const Context& context, TargetUse use);

  // Summed over the samples. Not called for a model that returns its own loss.
  virtual at::Tensor loss(const at::Tensor& prediction, const at::Tensor& target, bool training) const = 0;
  // As many scalars as measures() says, each summed over the samples.
  virtual Tensors measure(const at::Tensor& /*prediction*/, const at::Tensor& /*target*/) const { return {}; }
  virtual std::size_t measures() const { return 0; }
  // Adds to an evaluation that has the loss. `sums` are measure()'s over all `count` samples.
  virtual void report(std::span<const double> /*sums*/, double /*count*/, Evaluation& /*evaluation*/) const {}

  const Input& input() const { return input_; }
  // Empty for a built-in model.
  const std::optional<Signature>& signature() const { return signature_; }
  std::int64_t outputs() const { return outputs_; }

 private:
  struct Result {
    at::Tensor loss;
    at::Tensor prediction;
  };

  Tensors model_inputs(const Sample& sample) const;
  Result result_of(const Tensors& outputs, const Sample& sample, bool training) const;

  const Context& context_;
  Input input_;
  std::optional<Signature> signature_;
  std::vector<std::size_t>
      sources_;  // for each input of an imported model, its place in the inputs and then the target
  std::int64_t outputs_;
  Learner learner_;
};

}  // namespace lockstep
