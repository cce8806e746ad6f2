#include "worker/train/micro_batch.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "worker/device/autocast.h"
#include "worker/device/host_allocator.h"
#include "worker/step/stepper.h"
#include "worker/tasks/settings.h"
#include "worker/train/plan.h"

namespace lockstep {
namespace {

// The rest is for fragmentation, and for samples that are larger than those seen.
constexpr double kShareForActivations = 0.8;
constexpr std::int64_t kRaggedSamplesSeen = 256;  // by each rank

using Attempt = std::function<void(const Batch&)>;

std::int64_t elements_in(const Batch& batch) {
  std::int64_t elements = 0;
  for (const at::Tensor& field : batch.tensors) elements += field.numel();
  return elements;
}

// Empty if some rank has none.
std::optional<Batch> largest_sample(const Context& context, const Dataset& dataset) {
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

Batch repeated(Batch sample, std::int64_t rows) {
  for (at::Tensor& field : sample.tensors) field = field.repeat_interleave(rows, 0, rows);
  sample.sample_ids.resize(rows, sample.sample_ids.front());
  return sample;
}

// The greatest share of its room that any rank needs for `work`; above 1 if that does not suffice.
double share_of_room(const Context& context, const std::function<void()>& work) {
  Device& device = context.rank.device;
  const MemoryUse before = device.memory_use();
  const double room = kShareForActivations * static_cast<double>(before.limit - before.now);
  std::vector<double> shares(context.rank.host.size());
  try {
    const auto restore = c10::make_scope_exit([&] { device.limit_memory(before.limit); });
    device.limit_memory(before.now + static_cast<std::int64_t>(room));
    device.reset_peak();
    work();
    shares[context.rank.host.rank()] = static_cast<double>(device.memory_use().peak - before.now + 1) / room;
  } catch (const c10::OutOfMemoryError&) {
    shares[context.rank.host.rank()] = 2;
  }
  release_free_memory();
  sum_over_ranks(context.rank.host, shares);
  return std::ranges::max(shares);
}

// Up to `most` rows. Sizes that cut those into equally many micro-batches count as one.
std::int64_t most_rows_that_fit(const Run& run, Split split, std::int64_t most, const Attempt& attempt) {
  const std::optional<Batch> sample = largest_sample(run.context(), run.task().dataset(split));
  if (!sample) return most;  // no rank ever has more than one
  std::int64_t fits = 1;
  std::int64_t may_fit = most;
  while (divide_up(most, fits) > divide_up(most, may_fit)) {
    const std::int64_t rows = std::min(2 * fits, divide_up(fits + may_fit, 2));
    const double share = share_of_room(run.context(), [&] { attempt(repeated(*sample, rows)); });
    if (share > 1) {
      may_fit = rows - 1;
    } else {  // memory grows at most in proportion, so more rows may need no trial
      fits = static_cast<std::int64_t>(std::min<double>(may_fit, static_cast<double>(rows) / share));
    }
  }
  return divide_up(most, divide_up(most, fits));
}

void evaluate_once(const Run& run, const Batch& batch) {
  const Context& context = run.context();
  const c10::AutoGradMode no_grad(false);
  const Autocast autocast(context.rank.device.where().type(),
                          context.config.runtime().mixed_precision_dtype());
  if (!context.mode().predicts) {
    run.task().evaluate(batch, Split::kEval);
  } else if (Predictor* predictor = run.task().predictor()) {
    predictor->predict(batch);
  }
}

}  // namespace

void fit_micro_batch(Run& run, const std::optional<Manifest>& stored) {
  const Context& context = run.context();
  const TrainerConfig& config = context.config.trainer();
  if (!config.auto_batch_size()) return;
  context.rank.activity.enter(Phase::kForward);
  const bool trains = context.mode().reads_training_data;
  const std::int64_t slice =
      trains ? divide_up(config.global_batch_size(), context.rank.host.size()) : config.batch_size();
  std::int64_t rows =
      run.configuration().given("accumulation_steps") ? divide_up(slice, config.accumulation_steps()) : slice;
  // The micro-batches decide the bits, so a resume keeps them if it can.
  if (stored && stored->ranks() == context.rank.host.size())
    rows = std::min(rows, stored_config(*stored).trainer().batch_size());

  if (trains) {
    Stepper stepper(context.rank, step_settings(context), run.task());
    rows = most_rows_that_fit(run, Split::kTrain, rows, [&](const Batch& batch) { stepper.rehearse(batch); });
  }
  if (context.mode().reads_evaluation_data() && config.eval_batch_size() == 0)
    rows =
        most_rows_that_fit(run, Split::kEval, rows, [&](const Batch& batch) { evaluate_once(run, batch); });
  run.set_micro_batch(rows, divide_up(slice, rows));
  log::info("--batch_size auto takes {} in a forward pass", count_of(rows, "sample"));
}

}  // namespace lockstep
