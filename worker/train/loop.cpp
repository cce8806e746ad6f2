#include "worker/train/loop.h"

#include <algorithm>

#include "base/log.h"
#include "collectives/exchange.h"
#include "worker/optim/schedule.h"
#include "worker/train/evaluation.h"
#include "worker/train/plan.h"

namespace lockstep {
namespace {

std::string describe_fault(const StepResult& result, const TrainerConfig& config) {
  switch (result.fault) {
    case Verdict::Fault::kLossNotFinite: return "the loss is not finite";
    case Verdict::Fault::kLossTooLarge:
      return fmt::format("the loss {:g} is over --loss_upper_bound {:g}", result.record.loss,
                         config.loss_upper_bound());
    default: return "a gradient or buffer is not finite";
  }
}

}  // namespace

TrainingLoop::TrainingLoop(const Context& context, Task& task, ReplicatedState& state, Requests& requests,
                           SampleOrder order, const RunState& start, std::string data_fingerprint)
    : context_(context),
      config_(context.config.trainer()),
      task_(task),
      state_(state),
      requests_(requests),
      order_(order),
      data_fingerprint_(std::move(data_fingerprint)) {
  go_to(start);
}

ExitCode TrainingLoop::run() {
  open_streams();
  bool stopping = false;
  if (evaluation_due()) {  // the last start was stopped in it
    stopping = !evaluate_if_due();
    save();
  }
  while (!stopping && at_.step() < last_step_) {
    launch_step();
    const Outcome outcome = settle();
    if (outcome.divergence) {
      roll_back(*outcome.divergence);
      continue;
    }
    stopping = outcome.wishes.stop || !evaluate_if_due();
    if (stopping || outcome.wishes.save || checkpoint_due()) {
      save();
    } else if (checksum_due()) {
      state_.verify(at_.step());
    }
  }
  profiler_.finish();
  state_.finish_saves();
  reporter_.reset();
  if (finished()) return conclude();
  log::info("stopped on request after the checkpoint of step {}; the same command goes on", at_.step());
  return ExitCode::kStopped;
}

void TrainingLoop::go_to(const RunState& state) {
  at_ = state;
  const Cursor cursor = order_.usable(cursor_of(state));
  at_.set_epoch(cursor.epoch);
  at_.set_position(cursor.position);
  last_step_ = last_step(config_, order_, at_);
  context_.activity.set_step(at_.step());
}

// Streams are new after a rollback too: the loader has read ahead, and a recorded step reads the old one's
// memory.
void TrainingLoop::open_streams() {
  on_first_rank(context_.host, [&] {
    const LogCut cut{at_.step(), at_.epoch() + (at_.step() >= last_step_ ? 1 : 0), !evaluation_due()};
    reporter_.emplace(config_, cut, RunExtent{last_step_, order_.samples_per_epoch()});
  });
  stepper_ = std::make_unique<Stepper>(context_, task_);
  feeder_ = std::make_unique<Feeder>(context_, task_.dataset(Split::kTrain), order_, cursor_of(at_),
                                     last_step_ - at_.step());
}

void TrainingLoop::launch_step() {
  context_.activity.enter(Phase::kLoading);
  profiler_.before_step(at_.step() + 1, at_.position() == 0);
  DeviceBatch batch = feeder_->next();
  const Cursor cursor = cursor_of(at_);
  const Cursor next = order_.next(cursor);
  StepRecord record{.step = at_.step() + 1,
                    .epoch = cursor.epoch,
                    .samples = batch.global_size,
                    .epoch_samples = cursor.position + batch.global_size,
                    .ends_epoch = next.epoch != cursor.epoch,
                    .lr = learning_rate(config_, at_.step(), cursor.epoch, last_step_)};
  // A step without samples changes nothing, but still carries the ranks' wishes.
  if (std::ranges::count(at_.skipped_steps(), record.step) > 0)
    record.samples = batch.global_size = batch.size = 0;

  state_.check_saves();
  if (context_.host.rank() == 0 && config_.checkpoint_seconds() > 0 &&
      since(last_save_).count() > config_.checkpoint_seconds()) {
    last_save_ = Clock::now();
    requests_.ask_to_save();
  }
  stepper_->launch(batch, record, requests_.take());
  at_.set_step(record.step);
  at_.set_epoch(next.epoch);
  at_.set_position(next.position);
}

// Waits for the oldest step only if no more may be in flight, and for all of them only if the host is about
// to look at the weights. The count never depends on timing, so all ranks learn each verdict at one step.
TrainingLoop::Outcome TrainingLoop::settle() {
  Outcome outcome;
  bool draining = evaluation_due() || checkpoint_due() || checksum_due();
  while (stepper_->in_flight() > (draining ? 0 : stepper_->capacity() - 1)) {
    const StepResult result = stepper_->retire();
    outcome.wishes = {outcome.wishes.stop || result.wishes.stop, outcome.wishes.save || result.wishes.save};
    if (!outcome.divergence && result.fault > Verdict::Fault::kOverflow) outcome.divergence = result;
    draining = draining || outcome.divergence || outcome.wishes != Wishes{};
    if (outcome.divergence) continue;

    if (result.fault == Verdict::Fault::kOverflow)
      log::info("step {}: float16 overflowed, so the update was skipped", result.record.step);
    context_.activity.finish_step(result.record.step, result.record.samples);
    if (reporter_) reporter_->step_finished(result.record);
  }
  return outcome;
}

void TrainingLoop::roll_back(const StepResult& divergence) {
  const std::string cause = fmt::format("rank {} on {}, step {}: {}", divergence.blamed_rank,
                                        gather_texts(context_.host, host_name())[divergence.blamed_rank],
                                        divergence.record.step, describe_fault(divergence, config_));
  state_.finish_saves();
  reporter_.reset();
  if (at_.skipped_steps_size() >= config_.recovery_max_trials()) {
    throw AgreedError(
        ExitCode::kDiverged,
        fmt::format(
            "{}; training has diverged, and that update was not applied (--recovery_max_trials is {})", cause,
            config_.recovery_max_trials()));
  }

  const std::optional<Manifest> manifest = state_.find_checkpoint();
  manifest ? state_.load_found() : state_.load_first();
  RunState earlier = manifest ? manifest->state() : RunState();
  *earlier.mutable_skipped_steps() = at_.skipped_steps();
  earlier.add_skipped_steps(divergence.record.step);
  if (context_.host.rank() == 0) {
    log::warn("{}; rolling back to step {} to go on without that batch (trial {} of {})", cause,
              earlier.step(), earlier.skipped_steps_size(), config_.recovery_max_trials());
  }
  on_first_rank(context_.host, [&] { CheckpointStore(config_.model_dir()).tidy(earlier.step()); });
  go_to(earlier);
  open_streams();
}

// Returns false if a stop cut it short.
bool TrainingLoop::evaluate_if_due() {
  if (!evaluation_due()) return true;
  const std::optional<Evaluation> result = evaluate(context_, task_, requests_);
  if (!result) return false;
  at_.set_evaluated_step(at_.step());
  if (result->accuracy) at_.set_best_accuracy(std::max(*result->accuracy, at_.best_accuracy()));
  if (reporter_) reporter_->evaluated(at_.step(), *result);
  return true;
}

void TrainingLoop::save() {
  context_.activity.enter(Phase::kCheckpoint);
  state_.verify(at_.step());
  state_.save([&] { return make_manifest(context_.config, at_, context_.host.size(), data_fingerprint_); });
  last_save_ = Clock::now();
  if (reporter_) reporter_->restart_clock();
}

// An interval of 0 is each epoch. The end of the run counts as the end of every interval.
bool TrainingLoop::every(std::int64_t interval) const {
  return at_.step() > 0 &&
         (at_.step() >= last_step_ || (interval > 0 ? at_.step() % interval : at_.position()) == 0);
}

bool TrainingLoop::evaluation_due() const {
  return config_.mode() == "train_and_eval" && every(config_.validation_interval()) &&
         at_.evaluated_step() != at_.step();
}

ExitCode TrainingLoop::conclude() const {
  const std::string best =
      at_.has_best_accuracy() ? fmt::format("; best accuracy {:.2f}%", at_.best_accuracy()) : "";
  log::info("finished at step {}{}; the weights are in {}", at_.step(), best,
            (fs::path(config_.model_dir()) / "export" / "latest" / kModelFile).string());
  return judge_accuracy(context_, at_.best_accuracy());
}

ExitCode judge_accuracy(const Context& context, double accuracy) {
  const double target = context.config.trainer().target_accuracy();
  if (accuracy >= target) return ExitCode::kDone;
  if (context.host.rank() == 0)
    log::error("the accuracy of {:.2f}% misses --target_accuracy {:g}", accuracy, target);
  return ExitCode::kTargetMissed;
}

}  // namespace lockstep
