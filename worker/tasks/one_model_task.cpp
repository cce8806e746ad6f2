#include "worker/tasks/one_model_task.h"

#include <algorithm>

#include "worker/tasks/measures.h"

namespace lockstep {
namespace {

Tensors all_upcast(Tensors outputs) {
  std::ranges::transform(outputs, outputs.begin(), upcast);
  return outputs;
}

}  // namespace

void OneModelTask::start(Datasets datasets, const Model& model) {
  datasets_ = std::move(datasets);
  learner_ = std::make_unique<GraphLearner>(model, learner_setup(context_));
}

void OneModelTask::train(Step& step) {
  const Count total =
      step.count([this](const Batch& batch) { return count(batch); }, Step::IfNone::kChangeNothing);
  step.update(*learner_, [&](const Batch& batch, int chunk) {
    std::vector<LossTerms> losses;
    for (const at::Tensor& sum : summed_training_losses(batch, chunk)) losses.push_back({{sum, total}});
    return losses;
  });
}

Tensors OneModelTask::summed_training_losses(const Batch& batch, int chunk) const {
  Tensors losses;
  for (const Tensors& outputs : learner().train(chunk, model_inputs(batch, Split::kTrain)))
    losses.push_back(summed_loss(all_upcast(outputs), batch, true));
  return losses;
}

at::Tensor OneModelTask::evaluate(const Batch& batch, Split split) {
  return evaluate_observing(batch, split, [](const Tensors&) {});
}

at::Tensor OneModelTask::evaluate_observing(const Batch& batch, Split split,
                                            const std::function<void(const Tensors&)>& observe) const {
  const at::Tensor counted = count(batch);
  Tensors sums;
  for (int chunk = 0; chunk < learner().store.vmap_chunks(); ++chunk) {
    for (const Tensors& half : learner().evaluate(chunk, model_inputs(batch, split))) {
      const Tensors outputs = all_upcast(half);
      observe(outputs);
      sums.push_back(counted.defined() ? counted : samples_in(batch));
      sums.push_back(summed_loss(outputs, batch, false));
      std::ranges::copy(summed_measures(outputs, batch), std::back_inserter(sums));
    }
  }
  return joined(sums);
}

Evaluation OneModelTask::summarise(std::span<const double> sums) const {
  Evaluation evaluation = evaluation_of_loss(sums[1], sums[0]);
  const double by_loss = evaluation.score;
  report(sums.subspan(2), sums[0], evaluation);
  if (evaluation.score != by_loss && evaluation.main_metric == "loss") evaluation.main_metric.clear();
  return evaluation;
}

}  // namespace lockstep
