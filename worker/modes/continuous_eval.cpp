#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "job/migrations.h"
#include "proto/json.h"
#include "worker/checkpoint/watch.h"
#include "worker/modes/modes.h"
#include "worker/modes/stored_run.h"
#include "worker/train/best_export.h"
#include "worker/train/evaluation.h"
#include "worker/train/micro_batch.h"
#include "worker/train/plan.h"

namespace lockstep {
namespace {

class ContinuousEval : public Mode {
 public:
  using Mode::Mode;

  ExitCode run() override {
    const Communicator& host = job_.rank.host;
    const TrainerConfig& config = configuration_.values.trainer();
    open_folder();
    log::info("evaluating each checkpoint of {} on {}; rank 0 has {}", config.model_dir(),
              count_of(host.size(), "rank"), job_.resources);

    CheckpointWatch watch(job_.rank, job_.requests, config.model_dir(), progress_.step(),
                          Seconds(config.continuous_eval_timeout()));
    while (!has_lost_patience()) {
      std::optional<Checkpoint> checkpoint = watch.next();
      if (!checkpoint) break;
      // The run opens only now, since this job may start before the run whose settings it takes.
      const bool is_first = !run_;
      if (is_first) run_ = open_run_of([&] { return checkpoint->folder / kModelFile; }, configuration_, job_);
      const Manifest stored = checkpoint->manifest;
      check_fits(*run_, stored);
      run_->load(std::exchange(checkpoint, std::nullopt));
      if (is_first) fit_micro_batch(*run_, std::nullopt);
      evaluate_loaded(stored);
    }
    if (watch.exit_code() != ExitCode::kDone) return watch.exit_code();
    if (has_lost_patience()) {
      log::info("stopped early: {} in a row did not improve ({})",
                count_of(config.early_stopping_patience(), "evaluation"), progress_.criterion());
    }
    return judge_accuracy(host, progress_.best_accuracy(), config.target_accuracy());
  }

 private:
  bool has_lost_patience() const {
    return progress_.members_size() > 0 && out_of_patience(configuration_.values.trainer(), progress_);
  }

  // Locks the folder for evaluation, and reads where an earlier start ended.
  void open_folder() {
    std::string text;
    on_first_rank(job_.rank.host, [&] {
      make_folder(folder_.root);
      folder_lock_ = try_lock(folder_.evaluation_lock());
      if (!folder_lock_) throw bad_input("another job is evaluating {}", folder_.root.string());
      text = try_read_file(folder_.evaluated_step()).value_or("");
    });
    progress_ = read_evaluation_progress(broadcast_text(job_.rank.host, text));
  }

  void evaluate_loaded(const Manifest& stored) {
    RunState at = stored.state();
    at.set_best_accuracy(progress_.best_accuracy());
    // Patience counts this job's evaluations, whatever the trainer's own have been.
    at.set_criterion(progress_.criterion());
    for (int index = 0; index < at.members_size(); ++index) {
      if (!at.members(index).has_diverged_step())
        *at.mutable_members(index) =
            index < progress_.members_size() ? progress_.members(index) : RunState::Member();
    }
    job_.rank.activity.set_step(at.step());
    const std::optional<Evaluations> results = evaluate(*run_, evaluation_global_batch(*run_, stored), at);
    if (!results) return;  // The evaluation was stopped, and the watch will say so.
    progress_ = at;
    // A trainer that evaluates keeps export/best itself.
    if (stored_config(stored).trainer().mode() == train_mode().name)
      export_if_best(run_->context(), run_->saver(), at, *results);
    report_evaluation(*run_, at, *results);
    on_first_rank(job_.rank.host, [&] { write_atomically(folder_.evaluated_step(), to_json(at)); });
  }

  const RunFolder folder_{configuration_.values.trainer().model_dir()};
  Descriptor folder_lock_;
  std::unique_ptr<Run> run_;
  RunState progress_;  // This is the state after the last evaluation.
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
