#include "worker/train/micro_batch.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "worker/device/host_allocator.h"
#include "worker/train/dry_run.h"
#include "worker/train/plan.h"

namespace lockstep {
namespace {

// The rest of the memory is for fragmentation, and for samples that are larger than those seen.
constexpr double kShareForActivations = 0.8;

using Attempt = std::function<void(const Batch&)>;

Batch repeated(Batch sample, std::int64_t rows) {
  for (at::Tensor& field : sample.tensors) field = field.repeat_interleave(rows, 0, rows);
  sample.sample_ids.resize(rows, sample.sample_ids.front());
  return sample;
}

// Returns the greatest share of its free memory that any rank needs for `work`, or over 1 if one runs out.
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

// Returns at most `most` rows. Sizes that cut `most` into equally many micro-batches count as one size.
std::int64_t most_rows_that_fit(const Run& run, Split split, std::int64_t most, const Attempt& attempt) {
  const std::optional<Batch> sample = largest_sample(run, split);
  if (!sample) return most;  // Without a sample on each rank, none ever has more than one.
  std::int64_t fits = 1;
  std::int64_t may_fit = most;
  while (divide_up(most, fits) > divide_up(most, may_fit)) {
    const std::int64_t rows = std::min(2 * fits, divide_up(fits + may_fit, 2));
    const double share = share_of_room(run.context(), [&] { attempt(repeated(*sample, rows)); });
    if (share > 1) {
      may_fit = rows - 1;
    } else {  // Memory grows at most in proportion, so more rows may need no trial.
      fits = static_cast<std::int64_t>(std::min<double>(may_fit, static_cast<double>(rows) / share));
    }
  }
  return divide_up(most, divide_up(most, fits));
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

  if (trains)
    rows = most_rows_that_fit(run, Split::kTrain, rows,
                              [&](const Batch& batch) { dry_run_training(run, batch); });
  if (context.mode().reads_evaluation_data() && config.eval_batch_size() == 0)
    rows = most_rows_that_fit(run, Split::kEval, rows,
                              [&](const Batch& batch) { dry_run_evaluation(run, batch, Split::kEval); });
  run.set_micro_batch(rows, divide_up(slice, rows));
  log::info("--batch_size auto takes {} in a forward pass", count_of(rows, "sample"));
}

}  // namespace lockstep
