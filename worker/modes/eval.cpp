#include "base/log.h"
#include "collectives/exchange.h"
#include "worker/modes/modes.h"
#include "worker/modes/stored_run.h"
#include "worker/train/evaluation.h"

namespace lockstep {
namespace {

class Eval : public Mode {
 public:
  using Mode::Mode;

  ExitCode run() override {
    const std::optional<Manifest> stored = open_with_weights(run_, configuration_, job_, "evaluating");
    Communicator& host = job_.rank.host;
    const Config& config = configuration_.values;
    RunState at = stored ? stored->state() : RunState();
    at.clear_best_accuracy();
    const std::optional<Evaluations> results = evaluate(*run_, evaluation_global_batch(*run_, stored), at);
    if (!results) {
      log::info("stopped on request");
      return ExitCode::kStopped;
    }
    // A run's logs are about its own weights, so the results of other weights are only printed.
    if (!stored && any_rank(host, host.rank() == 0 && fs::exists(run_->folder().params()))) {
      for (const Evaluation& result : *results) log::info("{}", result.summary);
    } else {
      report_evaluation(*run_, at, *results);
    }
    return judge_accuracy(host, at.best_accuracy(), config.trainer().target_accuracy());
  }

 private:
  std::unique_ptr<Run> run_;
};

}  // namespace

Registry::ModeEntry eval_mode() {
  return {{"eval", "the newest checkpoint, or --init_checkpoint", "target_accuracy early_stopping_patience"},
          make_mode<Eval>,
          Registry::ModeEntry::Evaluates::kAtIntervals,
          /*reads_training_data=*/false};
}

}  // namespace lockstep
