#include <sys/resource.h>

#include "base/log.h"
#include "collectives/exchange.h"
#include "worker/modes/modes.h"
#include "worker/tasks/settings.h"
#include "worker/train/plan.h"
#include "worker/train/run.h"

namespace lockstep {
namespace {

// BenchData loads the run's batches, and logs each epoch's rate.
class BenchData : public Mode {
 public:
  using Mode::Mode;

  ExitCode run() override {
    Communicator& host = job_.rank.host;
    Configuration configuration = configuration_;
    together(host, [&] { resolve_batches(configuration, std::nullopt, host.size()); });
    run_ = open_run(std::move(configuration), job_);
    const Dataset& dataset = run_->task().dataset(Split::kTrain);
    SampleOrder order{};
    together(host, [&] { order = training_order(run_->context().config, dataset); });
    return time_batches(dataset, order);
  }

 private:
  ExitCode time_batches(const Dataset& dataset, const SampleOrder& order) const {
    const Rank& rank = job_.rank;
    const std::int64_t steps = last_step(run_->context().config.trainer(), order, {});
    rank.activity.enter(Phase::kLoading);
    auto began = Clock::now();
    Feeder feeder(rank, feeder_settings(run_->context()), dataset, order, {}, steps);
    std::int64_t samples = 0;
    for (std::int64_t step = 1; step <= steps; ++step) {
      samples += feeder.next().global_size;
      if (any_rank(rank.host, job_.requests.stop_wanted())) return ExitCode::kStopped;
      if (step % order.steps_per_epoch() != 0 && step < steps) continue;
      const double seconds = since(std::exchange(began, Clock::now())).count();
      rusage usage{};
      ::getrusage(RUSAGE_SELF, &usage);
      log::info("epoch {}  {} samples in {:.3f} s  {:.0f} samples/s  peak memory {} MiB",
                (step - 1) / order.steps_per_epoch(), samples, seconds,
                static_cast<double>(samples) / seconds, usage.ru_maxrss / 1024);
      samples = 0;
    }
    rank.synchronize();
    return ExitCode::kDone;
  }

  std::unique_ptr<Run> run_;
};

}  // namespace

Registry::ModeEntry bench_data_mode() {
  return {{"bench_data", "the loader's speed, without training"},
          make_mode<BenchData>,
          Registry::ModeEntry::Evaluates::kNever};
}

}  // namespace lockstep
