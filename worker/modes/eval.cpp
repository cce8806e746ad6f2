#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "worker/checkpoint/watch.h"
#include "worker/modes/modes.h"
#include "worker/modes/stored_run.h"
#include "worker/train/evaluation.h"
#include "worker/train/plan.h"
#include "worker/train/provenance.h"

namespace lockstep {
namespace {

class Eval : public Mode {
 public:
  using Mode::Mode;

  ExitCode run() override {
    std::optional<Checkpoint> checkpoint = own_checkpoint();
    const std::string& given = configuration_.values.task().init_checkpoint();
    const auto weights = [&] {
      return checkpoint      ? checkpoint->folder / kModelFile
             : given.empty() ? fs::path()
                             : weights_file_at(given);
    };
    run_ = open_run_of(weights, configuration_, job_);
    Communicator& host = job_.rank.host;
    const Config& config = configuration_.values;
    const std::optional<Manifest> stored = load_weights(std::exchange(checkpoint, std::nullopt));
    RunState at = stored ? stored->state() : RunState();
    job_.rank.activity.set_step(at.step());
    const std::string& source = given.empty() ? config.task().model() : given;
    log::info("evaluating {} on {}; rank 0 has {}",
              stored ? fmt::format("step {} of {}", at.step(), config.trainer().model_dir()) : source,
              count_of(host.size(), "rank"), job_.resources);

    at.clear_best_accuracy();
    const std::optional<Evaluations> results = evaluate(*run_, evaluation_global_batch(*run_, stored), at);
    if (!results) {
      log::info("stopped on request");
      return ExitCode::kStopped;
    }
    // A run's logs are about its own weights.
    if (!stored && any_rank(host, host.rank() == 0 && fs::exists(run_->folder().params()))) {
      for (const Evaluation& result : *results) log::info("{}", result.summary);
    } else {
      report_evaluation(*run_, at, *results);
    }
    return judge_accuracy(host, at.best_accuracy(), config.trainer().target_accuracy());
  }

 private:
  // Empty if the weights come from init_checkpoint or an imported model.
  std::optional<Checkpoint> own_checkpoint() const {
    const std::string& given = configuration_.values.task().init_checkpoint();
    std::optional<Checkpoint> checkpoint =
        find_checkpoint(job_.rank, {configuration_.values.trainer().model_dir()});
    // A fine-tuning run's own command names the weights that it began with, and means those it has now.
    if (checkpoint && !given.empty() && stored_config(checkpoint->manifest).task().init_checkpoint() != given)
      checkpoint.reset();
    return checkpoint;
  }

  std::optional<Manifest> load_weights(const std::optional<Checkpoint>& checkpoint) {
    if (!checkpoint && configuration_.values.task().init_checkpoint().empty() &&
        (run_->context().imported == nullptr || configuration_.given("model_dir"))) {
      throw AgreedError(ExitCode::kBadInput,
                        run_->folder().root.string() +
                            " has no checkpoint to evaluate; see --model_dir and --init_checkpoint");
    }
    if (checkpoint) check_fits(*run_, checkpoint->manifest);
    run_->state().load(checkpoint);
    return checkpoint ? std::optional(checkpoint->manifest) : std::nullopt;
  }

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
