#include "worker/train/evaluation.h"

#include <c10/core/GradMode.h>

#include "collectives/exchange.h"
#include "worker/device/autocast.h"
#include "worker/train/feeder.h"

namespace lockstep {
namespace {

at::Tensor evaluate_batch(const Context& context, Task& task, const DeviceBatch& batch, Split split) {
  const c10::AutoGradMode no_grad(false);
  const Autocast autocast(context.device.where().type(), context.config.runtime().mixed_precision_dtype());
  return task.evaluate(batch.fields, split);
}

}  // namespace

std::optional<Evaluation> evaluate(const Context& context, Task& task, const Requests& requests) {
  context.activity.enter(Phase::kEvaluation);
  const Dataset& dataset = task.dataset(Split::kEval);
  const SampleOrder order{dataset.size(), context.config.trainer().batch_size() * context.host.size()};
  Feeder feeder(context, dataset, order, {}, order.steps_per_epoch());

  at::Tensor total;
  for (std::int64_t i = 0; i < order.steps_per_epoch(); ++i) {
    if (any_rank(context.host, requests.stop_wanted())) return std::nullopt;
    const DeviceBatch batch = feeder.next();
    if (batch.size == 0) continue;
    const at::Tensor sums = evaluate_batch(context, task, batch, Split::kEval);
    total = total.defined() ? total + sums : sums;
  }

  context.synchronize();
  std::vector<double> sums(task.evaluation_sums());
  if (total.defined()) std::copy_n(total.cpu().const_data_ptr<double>(), sums.size(), sums.begin());
  sum_over_ranks(context.host, sums);
  return task.summarise(sums);
}

std::optional<std::string> single_value_batch_norm(const Context& context, Task& task) {
  const Dataset& dataset = task.dataset(Split::kTrain);
  const DeviceBatch first = [&] {
    Feeder feeder(context, dataset, {dataset.size(), 1}, {}, 1);
    DeviceBatch batch = feeder.next();
    context.synchronize();
    return batch;
  }();
  if (first.size == 1) evaluate_batch(context, task, first, Split::kTrain);
  for (const Learner* learner : task.learners()) {
    if (const auto& module = learner->replica.single_value_batch_norm()) return learner->prefix + *module;
  }
  return std::nullopt;
}

}  // namespace lockstep
