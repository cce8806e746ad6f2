#include "worker/modes/bench_data.h"

#include <sys/resource.h>

#include "base/log.h"
#include "collectives/exchange.h"
#include "worker/data/feeder.h"
#include "worker/train/plan.h"

namespace lockstep {

ExitCode time_batches(const Context& context, const Dataset& dataset, const SampleOrder& order,
                      const Requests& requests) {
  const std::int64_t steps = last_step(context.config.trainer(), order, {});
  context.activity.enter(Phase::kLoading);
  auto began = Clock::now();
  Feeder feeder(context, dataset, order, {}, steps);
  std::int64_t samples = 0;
  for (std::int64_t step = 1; step <= steps; ++step) {
    samples += feeder.next().global_size;
    if (any_rank(context.host, requests.stop_wanted())) return ExitCode::kStopped;
    if (step % order.steps_per_epoch() != 0 && step < steps) continue;
    const double seconds = since(std::exchange(began, Clock::now())).count();
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    log::info("epoch {}  {} samples in {:.3f} s  {:.0f} samples/s  peak memory {} MiB",
              (step - 1) / order.steps_per_epoch(), samples, seconds, static_cast<double>(samples) / seconds,
              usage.ru_maxrss / 1024);
    samples = 0;
  }
  context.synchronize();
  return ExitCode::kDone;
}

}  // namespace lockstep
