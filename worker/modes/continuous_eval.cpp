#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "worker/checkpoint/watch.h"
#include "worker/modes/modes.h"
#include "worker/modes/stored_run.h"
#include "worker/train/best_export.h"
#include "worker/train/evaluation.h"
#include "worker/train/plan.h"

namespace lockstep {
namespace {

class ContinuousEval : public Mode {
 public:
  using Mode::Mode;

  ExitCode run() override {
    run_ = open_run(configuration_, job_);
    Communicator& host = job_.rank.host;
    const TrainerConfig& config = configuration_.values.trainer();
    const std::int64_t evaluated = open_folder();
    log::info("evaluating each checkpoint of {} on {}; rank 0 has {}", config.model_dir(),
              count_of(host.size(), "rank"), job_.resources);

    CheckpointWatch watch(job_.rank, job_.requests, config.model_dir(), evaluated,
                          Seconds(config.continuous_eval_timeout()));
    while (std::optional<Checkpoint> checkpoint = watch.next()) {
      const Manifest stored = checkpoint->manifest;
      check_fits(*run_, stored);
      run_->state().load(std::exchange(checkpoint, std::nullopt));
      evaluate_loaded(stored);
    }
    if (watch.exit_code() != ExitCode::kDone) return watch.exit_code();
    return judge_accuracy(host, best_accuracy_, config.target_accuracy());
  }

 private:
  // Takes up where an earlier start ended. Returns, on rank 0, the last step that it evaluated.
  std::int64_t open_folder() {
    const RunFolder folder = run_->folder();
    std::vector<std::string> progress;
    on_first_rank(job_.rank.host, [&] {
      make_folder(folder.root);
      folder_lock_ = try_lock(folder.evaluation_lock());
      if (!folder_lock_) throw bad_input("another job is evaluating {}", folder.root.string());
      progress = split(try_read_file(folder.evaluated_step()).value_or(""), " \n");
    });
    progress.resize(2);
    best_accuracy_ = parse_number<double>(broadcast_text(job_.rank.host, progress[1])).value_or(0);
    return parse_number<std::int64_t>(progress[0]).value_or(0);
  }

  void evaluate_loaded(const Manifest& stored) {
    RunState at = stored.state();
    at.set_best_accuracy(best_accuracy_);
    job_.rank.activity.set_step(at.step());
    const std::optional<Evaluations> results = evaluate(*run_, evaluation_global_batch(*run_, stored), at);
    if (!results) return;  // it was stopped, and the watch will say so
    best_accuracy_ = at.best_accuracy();
    // A trainer that evaluates keeps export/best itself.
    if (stored_config(stored).trainer().mode() == train_mode().name)
      export_if_best(run_->context(), run_->state(), at, *results);
    report_evaluation(*run_, at, *results);
    on_first_rank(job_.rank.host, [&] {
      write_atomically(run_->folder().evaluated_step(), fmt::format("{} {}\n", at.step(), best_accuracy_));
    });
  }

  Descriptor folder_lock_;
  std::unique_ptr<Run> run_;
  double best_accuracy_ = 0;
};

}  // namespace

Registry::ModeEntry continuous_eval_mode() {
  return {{"continuous_eval", "each checkpoint that another job writes",
           "target_accuracy early_stopping_patience continuous_eval_timeout"},
          make_mode<ContinuousEval>,
          Registry::ModeEntry::Evaluates::kAtIntervals,
          /*reads_training_data=*/false};
}

}  // namespace lockstep
