#include "worker/modes/continuous_finetuning.h"

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "proto/run_folder.h"
#include "worker/checkpoint/exports.h"
#include "worker/checkpoint/watch.h"
#include "worker/train/loop.h"

namespace lockstep {
namespace {

constexpr std::string_view kPrefix = "from-step-";
constexpr const char* kFirstWeights = "init";

}  // namespace

ContinuousFinetuning::ContinuousFinetuning(Configuration configuration, const Context& job,
                                           Requests& requests, std::string resources)
    : configuration_(std::move(configuration)),
      job_(job),
      requests_(requests),
      resources_(std::move(resources)),
      folder_(configuration_.values.trainer().model_dir()),
      watched_(configuration_.values.task().init_checkpoint()) {}

fs::path ContinuousFinetuning::folder_of(std::int64_t step) const {
  return folder_ / fmt::format("{}{:08}", kPrefix, step);
}

ExitCode ContinuousFinetuning::run(const std::function<void()>& on_start) {
  std::int64_t step = 0;
  on_first_rank(job_.host, [&] {
    step = open_folder();
    on_start();
  });
  step = std::stoll(broadcast_text(job_.host, std::to_string(step)));
  // It may be unfinished. If not, this only finds that it has the same settings.
  if (step > 0 && !fine_tune(step)) return ExitCode::kStopped;

  const std::int64_t last = configuration_.values.trainer().pretrain_steps();
  log::info("watching {} for checkpoints after step {}", watched_.string(), step);
  CheckpointWatch watch(job_, requests_, watched_, step);
  while (last == 0 || step < last) {
    const std::optional<Checkpoint> checkpoint = watch.next();
    if (!checkpoint) break;
    step = checkpoint->manifest.state().step();
    if (last > 0 && step > last) break;
    on_first_rank(job_.host, [&] { keep_weights(*checkpoint); });
    if (!fine_tune(step)) return ExitCode::kStopped;
  }
  if (watch.exit_code() != ExitCode::kDone) return watch.exit_code();
  if (!run_) {
    throw AgreedError(ExitCode::kBadInput,
                      fmt::format("nothing was fine-tuned: {} has no checkpoint{}", watched_.string(),
                                  last > 0 ? " up to --pretrain_steps" : ""));
  }
  return judge_accuracy(job_, best_accuracy_);
}

void ContinuousFinetuning::refuse_another_source() const {
  const std::string before = read_params(folder_).task().init_checkpoint();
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

// The watched run may clean its checkpoint up before this one has a checkpoint of its own.
void ContinuousFinetuning::keep_weights(const Checkpoint& checkpoint) const {
  const auto weights = checkpoint.files.find(kModelFile);
  if (weights == checkpoint.files.end())
    throw bad_input("{} holds an array; only a solo run can be watched", watched_.string());
  const fs::path folder = folder_of(checkpoint.manifest.state().step()) / kFirstWeights;
  make_folder(folder);
  copy_assets(RunFolder{watched_}.latest_export(), folder);
  write_atomically(folder / kModelFile, weights->second);
}

bool ContinuousFinetuning::fine_tune(std::int64_t step) {
  log::info("fine-tuning from step {} of {}", step, watched_.string());
  Configuration own = configuration_;
  own.values.mutable_task()->set_init_checkpoint((folder_of(step) / kFirstWeights).string());
  TrainerConfig& trainer = *own.values.mutable_trainer();
  trainer.set_mode("train_and_eval");
  trainer.set_model_dir(folder_of(step).string());
  trainer.set_target_accuracy(0);
  trainer.add_allow_change("init_checkpoint");  // it lies within, so it moves with the folder
  for (const char* name : {"pretrain_steps", "continuous_eval_timeout"})
    find_setting(name).copy(default_config(), own.values);

  run_.reset();
  run_ = std::make_unique<Run>(std::move(own), job_, requests_, resources_);
  if (run_->train({.is_part = true}) == ExitCode::kStopped) return false;
  best_accuracy_ = std::max(best_accuracy_, run_->state().best_accuracy());
  on_first_rank(job_.host, [&] {
    write_metrics(step, run_->state());
    write_atomically(RunFolder{folder_}.params(),
                     to_yaml(configuration_.values));  // now that they have been accepted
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
