#pragma once

#include "worker/tasks/input.h"
#include "worker/tasks/model_loss.h"
#include "worker/tasks/one_model_task.h"

namespace lockstep {

// A ModelTask trains on the configured inputs and targets. Its model, built in or imported, makes one
// prediction. A subclass says what the loss is and what to measure.
class ModelTask : public OneModelTask, protected Predictor {
 public:
  std::vector<std::string> class_names() const override { return input_.class_names(); }
  std::int64_t class_count() const override { return signature() != nullptr ? input_.classes() : outputs_; }
  bool multi_label() const override { return input_.multi_label(); }
  std::vector<Example> examples(std::int64_t count) const override { return input_.examples(count); }
  Predictor* predictor() override { return returns_loss() && !signature()->prediction ? nullptr : this; }
  void train(Step& step) override;
  bool can_replay() const override { return !model_loss_ || !model_loss_->counts_by_chance(); }
  bool may_lack_labels() const override { return model_loss_ && model_loss_->may_lack_labels(); }
  bool lacks_labels(const Batch& batch, Split split) override;
  std::size_t evaluation_sums() const override;
  Evaluation summarise(std::span<const double> sums) const override;

 protected:
  // A built-in model gets an output per class, or per number of the target.
  // With `for_training`, a model that returns its own loss is trained through the graph that this makes of
  // its training graph, and the subclass overrides train(). Unless the subclass `measures_prediction`, such a
  // model makes none in an evaluation, where a language model's would take more memory than all else.
  ModelTask(const Context& context, TargetUse use, const OpenSource& open = open_source,
            const std::function<Graph(Graph)>& for_training = {}, bool measures_prediction = true);

  // Returns the loss, summed over the samples. It is not called for a model that returns its own loss.
  virtual at::Tensor loss(const at::Tensor& prediction, const at::Tensor& target, bool training) const = 0;
  // Returns as many scalars as measures() says, each summed over the samples.
  virtual Tensors measure(const at::Tensor& /*prediction*/, const at::Tensor& /*target*/) const { return {}; }

  const Input& input() const { return input_; }
  // Returns null for a built-in model.
  const Signature* signature() const { return context().signature(); }
  std::int64_t outputs() const { return outputs_; }
  // Returns a micro-batch in the order, shapes and types that the model takes.
  Tensors arranged(const Sample& sample) const;

 private:
  Tensors model_inputs(const Batch& batch, Split split) const override;
  at::Tensor summed_loss(const Tensors& results, const Batch& batch, bool training) const override;
  Tensors summed_measures(const Tensors& results, const Batch& batch) const override;
  Tensors predict(const Batch& batch) override;
  at::Tensor probabilities(const at::Tensor& /*predictions*/) const override { return {}; }
  bool has_user_metrics() const override;
  at::Tensor evaluate_keeping(const Batch& batch, Tensors& kept) override;
  std::vector<Metric> user_metrics(const ResultWriter& write) override;
  at::Tensor prediction_in(const Tensors& results) const;
  bool returns_loss() const { return signature() != nullptr && signature()->returns_loss; }

  Input input_;
  // Each input of an imported model has an index here into the data's inputs, which the target follows.
  std::vector<std::size_t> sources_;
  std::int64_t outputs_;
  bool keeps_prediction_;
  std::optional<ModelLoss> model_loss_;
};

}  // namespace lockstep
