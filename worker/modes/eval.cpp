// The modes of a Run that only evaluate.

#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "proto/run_folder.h"
#include "worker/checkpoint/watch.h"
#include "worker/train/best_export.h"
#include "worker/train/evaluation.h"
#include "worker/train/loop.h"
#include "worker/train/plan.h"
#include "worker/train/run.h"

namespace lockstep {
namespace {

constexpr const char* kProgressFile = "evaluated_step";

}  // namespace

void Run::fit_to(const std::optional<Manifest>& stored) {
  together(context_.host, [&] {
    if (stored) refuse_changes(context_.config, context_.model_fingerprint(), *stored, About::MODEL);
    if (stored && stored->companions_fingerprint() != fingerprint_of(task_->companions())) {
      throw bad_input(
          "{} was trained with another vocabulary or other classes; give the training run's data and flags",
          context_.config.trainer().model_dir());
    }
    TrainerConfig& trainer = *configuration_.values.mutable_trainer();
    if (trainer.global_batch_size() > 0) return;
    // validation_steps counts these.
    trainer.set_global_batch_size(stored ? stored_config(*stored).trainer().global_batch_size()
                                         : trainer.batch_size() * context_.host.size());
  });
}

void Run::log_results(const RunState& state, const Evaluations& results) const {
  on_first_rank(context_.host, [&] {
    // A new one each time, since a trainer that resumes replaces the files.
    Reporter reporter(context_.config, std::nullopt, {});
    reporter.evaluated(state, results);
    reporter.show(state.step(), draw_pictures(*task_));
  });
}

ExitCode Run::evaluate_only() {
  open_task();
  const Config& config = configuration_.values;
  const fs::path folder = config.trainer().model_dir();
  Communicator& host = context_.host;
  const std::string& given = config.task().init_checkpoint();
  std::optional<Manifest> stored = state_->find_checkpoint();
  // A fine-tuning run's own command names the weights that it began with, and means those it has now.
  if (stored && !given.empty() && stored_config(*stored).task().init_checkpoint() != given) stored.reset();
  if (!stored && given.empty() && (!imported_ || configuration_.given("model_dir"))) {
    throw AgreedError(
        ExitCode::kBadInput,
        folder.string() + " has no checkpoint to evaluate; see --model_dir and --init_checkpoint");
  }
  fit_to(stored);
  stored ? state_->load_found() : state_->load_first();
  RunState at = stored ? stored->state() : RunState();
  context_.activity.set_step(at.step());
  const std::string& source = given.empty() ? config.task().model() : given;
  log::info("evaluating {} on {}; rank 0 has {}",
            stored ? fmt::format("step {} of {}", at.step(), folder.string()) : source,
            count_of(host.size(), "rank"), resources_);

  at.clear_best_accuracy();
  const std::optional<Evaluations> results = evaluate(context_, *task_, requests_, at);
  if (!results) {
    log::info("stopped on request");
    return ExitCode::kStopped;
  }
  // A run's logs are about its own weights.
  if (!stored && any_rank(host, host.rank() == 0 && fs::exists(RunFolder{folder}.params()))) {
    for (const Evaluation& result : *results) log::info("{}", result.summary);
  } else {
    log_results(at, *results);
  }
  return judge_accuracy(context_, at.best_accuracy());
}

ExitCode Run::evaluate_continuously() {
  open_task();
  const fs::path folder = context_.config.trainer().model_dir();
  // The last step that was evaluated, and the best accuracy so far.
  std::vector<std::string> progress;
  on_first_rank(context_.host, [&] {
    make_folder(folder);
    folder_lock_ = try_lock(folder / ".evaluation.lock");
    if (!folder_lock_) throw bad_input("another job is evaluating {}", folder.string());
    progress = split(try_read_file(folder / kProgressFile).value_or(""), " \n");
  });
  progress.resize(2);
  double best = parse_number<double>(broadcast_text(context_.host, progress[1])).value_or(0);
  log::info("evaluating each checkpoint of {} on {}; rank 0 has {}", folder.string(),
            count_of(context_.host.size(), "rank"), resources_);

  CheckpointWatch watch(context_, requests_, folder, parse_number<std::int64_t>(progress[0]).value_or(0));
  while (std::optional<Checkpoint> checkpoint = watch.next()) {
    const Manifest stored = checkpoint->manifest;
    fit_to(stored);
    state_->load(std::move(*checkpoint));
    RunState at = stored.state();
    at.set_best_accuracy(best);
    context_.activity.set_step(at.step());
    const std::optional<Evaluations> results = evaluate(context_, *task_, requests_, at);
    if (!results) continue;  // the watch says why
    best = at.best_accuracy();
    // A trainer that evaluates keeps export/best itself.
    if (stored_config(stored).trainer().mode() == "train") export_if_best(context_, *state_, at, *results);
    log_results(at, *results);
    on_first_rank(context_.host,
                  [&] { write_atomically(folder / kProgressFile, fmt::format("{} {}\n", at.step(), best)); });
  }
  return watch.exit_code() == ExitCode::kDone ? judge_accuracy(context_, best) : watch.exit_code();
}

}  // namespace lockstep
