#include "worker/train/dry_run.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "collectives/exchange.h"
#include "worker/checkpoint/state_file.h"
#include "worker/device/autocast.h"
#include "worker/tasks/settings.h"

namespace lockstep {
namespace {

constexpr std::int64_t kRaggedSamplesSeen = 256;  // per rank

std::int64_t elements_in(const Batch& batch) {
  std::int64_t elements = 0;
  for (const at::Tensor& field : batch.tensors) elements += field.numel();
  return elements;
}

}  // namespace

std::optional<Batch> largest_sample(const Run& run, Split split) {
  const Context& context = run.context();
  const Dataset& dataset = run.task().dataset(split);
  const SampleOrder order{dataset.size(), context.rank.host.size(), /*seed=*/0, /*shuffle=*/true};
  const std::int64_t wanted = is_ragged(dataset.fields()) ? kRaggedSamplesSeen : 1;
  Feeder feeder(context.rank, feeder_settings(context), dataset, order, {}, order.steps_per_epoch());
  std::optional<Batch> largest;
  for (std::int64_t i = 0;
       i < order.steps_per_epoch() && (i < wanted || any_rank(context.rank.host, !largest)); ++i) {
    const DeviceBatch batch = feeder.next();
    if (batch.size == 0 || (largest && elements_in(*largest) >= elements_in(batch.fields))) continue;
    for (at::Tensor& field : largest.emplace(batch.fields).tensors) field = field.clone();
  }
  context.rank.synchronize();
  return any_rank(context.rank.host, !largest) ? std::nullopt : largest;
}

void dry_run_training(const Run& run, const Batch& batch) {
  const Rank& rank = run.context().rank;
  const std::vector<Learner*> learners = run.task().learners();
  SoloCommunicator alone(rank.peers.deadline());
  for (Learner* learner : learners) learner->begin_step(alone, /*is_full=*/false);
  const std::string state = state_file_of(run.task().statefuls());
  const auto restore = c10::make_scope_exit([&] {
    for (Learner* learner : learners) learner->begin_step(rank.peers, /*is_full=*/false);
    load_state_file(state, run.task().statefuls());
  });
  const std::int64_t rows = std::ssize(batch.sample_ids);
  const DeviceBatch slice{.planned_size = 1,
                          .global_size = rows * rank.host.size(),
                          .size = rows,
                          .fields = batch.rows(0, 0),
                          .ragged = {batch}};
  const at::Tensor control = learners.front()->store.weights().new_zeros({kControlWords});
  run_eagerly(rank.among(alone), step_settings(run.context()), run.task(),
              {.step = 0, .slices = {&slice, 1}, .control = control, .is_dry_run = true});
}

void dry_run_evaluation(const Run& run, const Batch& batch, Split split) {
  const Context& context = run.context();
  const c10::AutoGradMode no_grad(false);
  const Autocast autocast(context.rank.device.where().type(),
                          context.config.runtime().mixed_precision_dtype());
  if (!context.mode().predicts) {
    run.task().evaluate(batch, split);
  } else if (Predictor* predictor = run.task().predictor()) {
    predictor->predict(batch);
  }
}

ForwardProfile profile_one_sample(const Run& run) {
  const Context& context = run.context();
  const Dataset& dataset = run.task().dataset(Split::kTrain);
  Feeder feeder(context.rank, feeder_settings(context), dataset, {dataset.size(), 1}, {}, dataset.size());
  DeviceBatch first = feeder.next();
  while (first.global_size == 0) first = feeder.next();

  ForwardProfile profile;
  for (Learner* learner : run.task().learners()) learner->set_profile(&profile);
  together(context.rank.host, [&] {
    if (first.size == 1) dry_run_evaluation(run, first.fields, Split::kTrain);
  });
  for (Learner* learner : run.task().learners()) learner->set_profile(nullptr);
  context.rank.synchronize();  // The device may still be reading the feeder's memory.
  return profile;
}

}  // namespace lockstep
