#include "worker/modes/continuous_finetuning.h"

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "job/run_folder.h"
#include "worker/checkpoint/exports.h"
#include "worker/checkpoint/frozen_file.h"
#include "worker/checkpoint/watch.h"
#include "worker/train/evaluation.h"
#include "worker/train/folder_lock.h"

namespace lockstep {
namespace {

constexpr std::string_view kPrefix = "from-step-";
constexpr const char* kFirstWeights = "init";

void require_watched_run(const Configuration& configuration) {
  configuration.require(!configuration.values.task().init_checkpoint().empty(), "mode",
                        "continuous_train_and_eval needs the run folder to watch, as --init_checkpoint");
}

}  // namespace

Registry::ModeEntry continuous_finetuning_mode() {
  return {
      {"continuous_train_and_eval", "a fine-tuning run from each checkpoint of another job",
       "target_accuracy early_stopping_patience continuous_eval_timeout pretrain_steps", require_watched_run},
      make_mode<ContinuousFinetuning>};
}

fs::path ContinuousFinetuning::folder_of(std::int64_t step) const {
  return folder_ / fmt::format("{}{:08}", kPrefix, step);
}

ExitCode ContinuousFinetuning::run() {
  std::int64_t step = 0;
  on_first_rank(job_.rank.host, [&] {
    step = open_folder();
    job_.publish();
  });
  step = std::stoll(broadcast_text(job_.rank.host, std::to_string(step)));
  // The last fine-tuning may be unfinished. If not, this only checks that its settings are the same.
  if (step > 0 && !fine_tune(step)) return ExitCode::kStopped;

  const TrainerConfig& config = configuration_.values.trainer();
  const std::int64_t last = config.pretrain_steps();
  log::info("watching {} for checkpoints after step {}", watched_.string(), step);
  CheckpointWatch watch(job_.rank, job_.requests, watched_, step, Seconds(config.continuous_eval_timeout()));
  while (last == 0 || step < last) {
    const std::optional<Checkpoint> checkpoint = watch.next();
    if (!checkpoint) break;
    step = checkpoint->manifest.state().step();
    if (last > 0 && step > last) break;
    on_first_rank(job_.rank.host, [&] { keep_weights(*checkpoint); });
    if (!fine_tune(step)) return ExitCode::kStopped;
  }
  if (watch.exit_code() != ExitCode::kDone) return watch.exit_code();
  if (!training_) {
    throw AgreedError(ExitCode::kBadInput,
                      fmt::format("nothing was fine-tuned: {} has no checkpoint{}", watched_.string(),
                                  last > 0 ? " up to --pretrain_steps" : ""));
  }
  return judge_accuracy(job_.rank.host, best_accuracy_, config.target_accuracy());
}

void ContinuousFinetuning::refuse_another_source() const {
  const std::string before = read_config(RunFolder{folder_}.params()).task().init_checkpoint();
  std::error_code ignored;
  if (before == watched_ || fs::equivalent(before, watched_, ignored) ||
      std::ranges::count(configuration_.values.trainer().allow_change(), "init_checkpoint") > 0)
    return;
  throw bad_input(
      "{} holds another run: init_checkpoint is {} but was {}; choose a new --model_dir, or pass "
      "--allow_change init_checkpoint",
      folder_.string(), watched_.string(), before);
}

// Returns the last step whose weights are here, or 0.
std::int64_t ContinuousFinetuning::open_folder() {
  if (fs::is_regular_file(watched_) || fs::exists(watched_ / kModelFile))
    throw bad_input("--init_checkpoint: {} is not a run folder, so there is nothing to watch",
                    watched_.string());
  if (fs::weakly_canonical(watched_ / "") == fs::weakly_canonical(folder_ / "") ||
      fs::exists(RunFolder{folder_}.checkpoints()) || fs::exists(RunFolder{folder_}.search()))
    throw bad_input("{} holds another run; choose a new --model_dir", folder_.string());
  folder_lock_ = lock_run_folder(folder_);

  std::int64_t last = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
    const fs::path& path = entry.path();
    const std::string name = path.filename().string();
    if (name.starts_with(kPrefix) && fs::exists(path / kFirstWeights / kModelFile))
      last = std::max(last, parse_number<std::int64_t>(name.substr(kPrefix.size())).value_or(0));
  }
  if (last > 0) refuse_another_source();
  if (last == 0) write_atomically(RunFolder{folder_}.params(), to_yaml(configuration_.values));
  return last;
}

// The watched run may delete its checkpoint before the fine-tuning has saved one.
void ContinuousFinetuning::keep_weights(const Checkpoint& checkpoint) const {
  if (!checkpoint.files.contains(kModelFile))
    throw bad_input("{} holds an array; only a solo run can be watched", watched_.string());
  const fs::path folder = folder_of(checkpoint.manifest.state().step()) / kFirstWeights;
  make_folder(folder);
  copy_assets(RunFolder{watched_}.latest_export(), folder);
  WholeWeights::of(checkpoint, std::string(kModelFile)).write(folder / kModelFile);
}

bool ContinuousFinetuning::fine_tune(std::int64_t step) {
  log::info("fine-tuning from step {} of {}", step, watched_.string());
  Configuration tuning = configuration_;
  tuning.values.mutable_task()->set_init_checkpoint((folder_of(step) / kFirstWeights).string());
  TrainerConfig& trainer = *tuning.values.mutable_trainer();
  trainer.set_mode("train_and_eval");
  trainer.set_model_dir(folder_of(step).string());
  trainer.set_target_accuracy(0);
  trainer.add_allow_change("init_checkpoint");  // The first weights move with the folder that they lie in.
  for (const char* name : {"pretrain_steps", "continuous_eval_timeout"})
    find_setting(name).copy(default_config(), tuning.values);

  const ExitCode ending = training_.emplace(job_).run(tuning, {.is_part = true});
  if (ending == ExitCode::kStopped) return false;
  best_accuracy_ = std::max(best_accuracy_, training_->state().best_accuracy());
  on_first_rank(job_.rank.host, [&] {
    write_metrics(step, training_->state());
    write_atomically(RunFolder{folder_}.params(),
                     to_yaml(configuration_.values));  // A run has now accepted these settings.
  });
  return true;
}

void ContinuousFinetuning::write_metrics(std::int64_t step, const RunState& state) const {
  nlohmann::json result{{"pretrain_step", step}, {"step", state.step()}};
  for (const RunState::Member& member : state.members()) {
    const std::map<std::string, double> metrics(member.metrics().begin(), member.metrics().end());
    state.members_size() == 1 ? result.update(metrics) : result["members"].push_back(metrics);
  }
  write_atomically(folder_ / fmt::format("metrics-{}.json", step), result.dump(2) + "\n");
}

}  // namespace lockstep
