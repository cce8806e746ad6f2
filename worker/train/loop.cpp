#include "worker/train/loop.h"

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "proto/members.h"
#include "proto/run_folder.h"
#include "worker/optim/schedule.h"
#include "worker/report/ranking.h"
#include "worker/train/best_export.h"
#include "worker/train/evaluation.h"
#include "worker/train/plan.h"

namespace lockstep {
namespace {

bool is_divergence(const Fault& fault) { return fault.kind > Verdict::Fault::kOverflow; }

std::string describe_fault(Verdict::Fault fault, double loss, const TrainerConfig& config) {
  switch (fault) {
    case Verdict::Fault::kLossNotFinite: return "the loss is not finite";
    case Verdict::Fault::kLossTooLarge:
      return fmt::format("the loss {:g} is over --loss_upper_bound {:g}", loss, config.loss_upper_bound());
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
  start_log_ = std::make_unique<StartLog>(context_, at_.step());
  open_streams();
  bool stopping = false;
  if (evaluation_due()) {  // the last start was stopped in it
    stopping = !evaluate_if_due();
    save();
  }
  while (!stopping && !has_ended()) {
    launch_step();
    const Outcome outcome = settle();
    if (outcome.divergence) {
      roll_back(*outcome.divergence);
      continue;
    }
    stopping = outcome.flags.stop || !evaluate_if_due();
    if (stopping || outcome.flags.save || checkpoint_due()) {
      save();
    } else if (checksum_due()) {
      state_.verify(at_.step());
    }
  }
  profiler_.finish();
  state_.finish_saves();
  reporter_.reset();
  start_log_->update(at_.step(), finished() ? "finished" : "stopped");
  if (finished()) return conclude();
  log::info("stopped on request after the checkpoint of step {}; the same command goes on", at_.step());
  return ExitCode::kStopped;
}

void TrainingLoop::go_to(const RunState& state) {
  at_ = state;
  while (at_.members_size() < member_count(context_.config)) at_.add_members();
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
    reporter_.emplace(context_.config, cut, RunExtent{last_step_, order_.samples_per_epoch()});
  });
  for (int member = 0; member < at_.members_size(); ++member) {
    if (!at_.members(member).has_diverged_step()) continue;
    for (Learner* learner : task_.learners()) learner->optimizer.freeze(member);
  }
  stepper_ = std::make_unique<Stepper>(context_, task_);
  feeder_ = std::make_unique<Feeder>(context_, task_.dataset(Split::kTrain), order_, cursor_of(at_),
                                     last_step_ - at_.step());
}

void TrainingLoop::launch_step() {
  context_.activity.enter(Phase::kLoading);
  profiler_.before_step(at_.step() + 1, at_.position() == 0);
  const std::int64_t skipped_before = feeder_->skipped();
  DeviceBatch batch = feeder_->next();
  at_.set_skipped_files(at_.skipped_files() + feeder_->skipped() - skipped_before);
  const Cursor cursor = cursor_of(at_);
  const Cursor next = order_.next(cursor);
  StepRecord record{.step = at_.step() + 1,
                    .epoch = cursor.epoch,
                    .samples = batch.global_size,
                    .epoch_samples = cursor.position + order_.batch_size(cursor),
                    .ends_epoch = next.epoch != cursor.epoch};
  for (int member = 0; member < at_.members_size(); ++member)
    record.members.push_back({learning_rate(config_, member, at_.step(), cursor.epoch, last_step_)});
  // A step without samples changes nothing, but still carries the ranks' control flags.
  if (std::ranges::count(at_.skipped_steps(), record.step) > 0)
    record.samples = batch.planned_size = batch.global_size = batch.size = 0;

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
    StepResult result = stepper_->retire();
    outcome.flags = {outcome.flags.stop || result.flags.stop, outcome.flags.save || result.flags.save};
    if (!outcome.divergence && freeze_diverged(result)) outcome.divergence = result;
    draining = draining || outcome.divergence || outcome.flags != ControlFlags{};
    if (outcome.divergence) continue;

    for (std::size_t member = 0; member < result.faults.size(); ++member) {
      if (result.faults[member].kind != Verdict::Fault::kOverflow) continue;
      log::info("step {}: float16 overflowed, so the update {}was skipped", result.record.step,
                result.faults.size() > 1 ? fmt::format("of member {} ", member) : "");
    }
    context_.activity.finish_step(result.record.step, result.record.samples * at_.members_size());
    if (reporter_) reporter_->step_finished(result.record);
  }
  return outcome;
}

// The device has frozen the model at fault already; a member's other models follow. Returns whether none is
// left.
bool TrainingLoop::freeze_diverged(StepResult& result) {
  std::vector<StepRecord::Member>& members = result.record.members;
  for (int index = 0; index < at_.members_size(); ++index)
    members[index].frozen = is_divergence(result.faults[index]) || at_.members(index).has_diverged_step();
  if (std::ranges::all_of(members, &StepRecord::Member::frozen)) return true;

  for (int index = 0; index < at_.members_size(); ++index) {
    if (!is_divergence(result.faults[index])) continue;
    at_.mutable_members(index)->Clear();
    at_.mutable_members(index)->set_diverged_step(result.record.step);
    for (Learner* learner : task_.learners()) learner->optimizer.freeze(index);
    if (context_.host.rank() != 0) continue;
    log::warn("step {}: member {} ({}) has diverged, and is frozen: {}", result.record.step, index,
              describe_member(context_.config, index),
              describe_fault(result.faults[index].kind, members[index].loss, config_));
  }
  return false;
}

void TrainingLoop::roll_back(const StepResult& divergence) {
  const auto fault = std::ranges::find_if(divergence.faults, is_divergence);
  const double loss = divergence.record.members[fault - divergence.faults.begin()].loss;
  const std::string cause = fmt::format("rank {} on {}, step {}: {}", fault->blamed_rank,
                                        gather_texts(context_.host, host_name())[fault->blamed_rank],
                                        divergence.record.step, describe_fault(fault->kind, loss, config_));
  state_.finish_saves();
  reporter_.reset();
  if (at_.skipped_steps_size() >= config_.recovery_max_trials()) {
    start_log_->update(divergence.record.step, "diverged");
    if (at_.members_size() > 1)
      throw AgreedError(ExitCode::kDiverged, cause + "; every member of the array has diverged");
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
  stepper_->make_room();
  const std::optional<Evaluations> results = evaluate(context_, task_, requests_, at_);
  if (!results) return false;
  export_if_best(context_, state_, at_, *results);
  if (reporter_) reporter_->evaluated(at_, *results);
  return true;
}

void TrainingLoop::save() {
  context_.activity.enter(Phase::kCheckpoint);
  state_.verify(at_.step());
  if (reporter_) reporter_->show(at_.step(), draw_pictures(task_));
  at_.set_finished(finished());
  state_.save([&] {
    Manifest manifest = make_manifest(context_.config, at_, context_.host.size(), data_fingerprint_);
    manifest.set_model_fingerprint(context_.model_fingerprint());
    return manifest;
  });
  start_log_->update(at_.step());
  last_save_ = Clock::now();
  if (reporter_) reporter_->restart_clock();
}

bool TrainingLoop::has_ended() const { return at_.step() >= last_step_ || out_of_patience(config_, at_); }

// An interval of 0 is each epoch. The end of the run counts as the end of every interval.
bool TrainingLoop::every(std::int64_t interval) const {
  return at_.step() > 0 && (has_ended() || (interval > 0 ? at_.step() % interval : at_.position()) == 0);
}

bool TrainingLoop::evaluation_due() const {
  if (config_.mode() == "train" || at_.evaluated_step() == at_.step()) return false;
  return config_.mode() == "train_and_post_eval" ? has_ended() : every(config_.validation_interval());
}

ExitCode TrainingLoop::conclude() const {
  const std::string best =
      at_.has_best_accuracy() ? fmt::format("; best accuracy {:.2f}%", at_.best_accuracy()) : "";
  const fs::path folder = RunFolder{config_.model_dir()}.latest_export();
  if (at_.members_size() > 1) on_first_rank(context_.host, [this] { report_members(context_.config, at_); });
  if (at_.skipped_files() > 0)
    log::info("bad files were left out of training {}", count_of(at_.skipped_files(), "time"));
  if (at_.step() < last_step_) {
    log::info("stopped early: {} in a row did not improve ({}); the best weights are in {}",
              count_of(config_.early_stopping_patience(), "evaluation"), at_.criterion(),
              RunFolder{config_.model_dir()}.best_export().string());
  }
  log::info("finished at step {}{}; the weights are in {}", at_.step(), best,
            (at_.members_size() > 1 ? folder : folder / kModelFile).string());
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
