#include "worker/train/loop.h"

#include <algorithm>

#include "base/log.h"
#include "base/names.h"
#include "collectives/exchange.h"
#include "proto/members.h"
#include "worker/checkpoint/watch.h"
#include "worker/optim/schedule.h"
#include "worker/step/device_stepper.h"
#include "worker/tasks/settings.h"
#include "worker/train/best_export.h"
#include "worker/train/conclusion.h"
#include "worker/train/divergence.h"

namespace lockstep {
namespace {

ProfilerSettings profiler_settings(const Config& config) {
  const RuntimeConfig& runtime = config.runtime();
  return {runtime.profile_step(), runtime.profile_steps(), runtime.profile_operators(),
          runtime.metrics_debug(), config.trainer().model_dir()};
}

}  // namespace

TrainingLoop::TrainingLoop(Run& run, RunPlan plan)
    : run_(run),
      context_(run.context()),
      rank_(context_.rank),
      plan_(std::move(plan)),
      config_(plan_.config.trainer()),
      schedule_(find_named(context_.registry.schedules, "schedule", config_.lr_scheduler_type())),
      mode_(context_.mode()),
      profiler_(rank_, profiler_settings(plan_.config)) {
  go_to(plan_.start);
}

void TrainingLoop::start() {
  on_first_rank(rank_.host, [this] { claim_.emplace(run_.folder()); });
  run_.saver().prepare_saves(claim_);
  start_log_ = std::make_unique<StartLog>(rank_, run_.folder(), at_.step());
  open_streams();
  rescuer_ = std::make_unique<Rescuer>(run_, plan_);
  // A rollback needs the first weights, and the engine can't make a Python module's again.
  if (run_.python_task() != nullptr && at_.step() == 0 && config_.recovery_max_trials() > 0) save();
  if (!evaluation_due() && !has_ended()) return;
  rescuing([this] {  // The previous start ended before it had evaluated or saved its last step.
    stopping_ = evaluation_due() && !evaluate_and_report();
    save();
  });
}

const StepRecord& TrainingLoop::begin_step() {
  rescuing([this] {
    rank_.activity.enter(Phase::kLoading);
    profiler_.before_step(at_.step() + 1, at_.position() == 0);
    batch_ = stepper_->take_batch();
    const bool is_skipped = std::ranges::count(at_.skipped_steps(), at_.step() + 1) > 0;
    record_ = {.step = at_.step() + 1,
               .epoch = batch_.cursor.epoch,
               .samples = is_skipped ? 0 : batch_.samples,
               .epoch_samples = batch_.cursor.position + batch_.positions,
               .ends_epoch = batch_.next.epoch != batch_.cursor.epoch};
    set_rates(record_);
    run_.saver().check_saves();
    if (rank_.host.rank() == 0 && config_.checkpoint_seconds() > 0 &&
        since(last_save_).count() > config_.checkpoint_seconds()) {
      last_save_ = Clock::now();
      run_.job().requests.ask_to_save();
    }
  });
  return record_;
}

void TrainingLoop::end_step(std::int64_t tokens) {
  rescuing([&] {
    stepper_->launch(record_, run_.job().requests.take());
    at_.set_step(record_.step);
    at_.set_epoch(batch_.next.epoch);
    at_.set_position(batch_.next.position);
    at_.set_skipped_files(at_.skipped_files() + batch_.skipped_files);
    at_.set_tokens(at_.tokens() + tokens);
    last_step_ = lockstep::last_step(config_, plan_.order, at_);
    if (reporter_) reporter_->set_last_step(last_step_);
    rescuer_->note_launched(at_);
    const Outcome outcome = settle(evaluation_due() || checkpoint_due() || checksum_due());
    if (outcome.divergence) return roll_back(*outcome.divergence);
    stopping_ = outcome.flags.stop;
    if (!stopping_ && evaluation_due()) {
      if (outcome.flags.save || checkpoint_due())
        save();  // The save comes first, since an evaluation may fail or be killed.
      stopping_ = !evaluate_and_report();
    }
    if (stopping_ || outcome.flags.save || checkpoint_due()) {
      save();
    } else if (checksum_due()) {
      run_.state().verify(at_.step());
    }
  });
}

void TrainingLoop::cancel_step() {
  stopping_ = true;
  if (at_.step() > 0) rescuing([this] { save(); });
}

ExitCode TrainingLoop::finish() {
  rescuing([this] {
    profiler_.finish();
    run_.saver().finish_saves();
  });
  rescuer_.reset();
  reporter_.reset();
  start_log_->update(at_.step(), finished() ? "finished" : "stopped");
  if (finished()) return conclude(run_, plan_.config, at_, last_step_);
  log::info("stopped on request after the checkpoint of step {}; the same command goes on", at_.step());
  return ExitCode::kStopped;
}

void TrainingLoop::rescuing(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    rescue(error);
    throw;
  }
}

void TrainingLoop::rescue(const Error& error) {
  if (rescuer_) rescuer_->save_if_a_rank_is_lost(error, last_step_, [this] { drain(); });
  rescuer_.reset();
}

void TrainingLoop::save_after_failure(Communicator& control) {
  if (rescuer_) rescuer_->save_on_any_rank(control, last_step_, [this] { drain(); });
  rescuer_.reset();
}

void TrainingLoop::drain() {
  stepper_->undo_unfinished_steps();
  settle(/*draining=*/true);
}

void TrainingLoop::go_to(const RunState& state) {
  at_ = state;
  saved_step_.reset();
  while (at_.members_size() < plan_.members) at_.add_members();
  const Cursor cursor = plan_.order.usable(cursor_of(state));
  at_.set_epoch(cursor.epoch);
  at_.set_position(cursor.position);
  last_step_ = lockstep::last_step(config_, plan_.order, at_);
  rank_.activity.set_step(at_.step());
}

// A rollback reopens the streams, since the loader has read ahead and a captured step reads the old one's
// memory.
void TrainingLoop::open_streams() {
  on_first_rank(rank_.host, [&] {
    const LogCut cut{at_.step(), at_.epoch() + (at_.step() >= last_step_ ? 1 : 0), !evaluation_due(),
                     at_.last_metrics()};
    reporter_.emplace(ReportSettings{run_.folder(), plan_.members, config_.log_steps()}, cut,
                      RunExtent{last_step_, plan_.order.is_stream() ? 0 : plan_.order.samples_per_epoch()});
  });
  at_.clear_last_metrics();
  for (int member = 0; member < at_.members_size(); ++member) {
    if (!at_.members(member).has_diverged_step()) continue;
    for (Learner* learner : run_.task().learners()) learner->optimizer.freeze(member);
  }
  stepper_.reset();
  if (PythonTask* python = run_.python_task()) {
    stepper_ = python->make_stepper(plan_.order, cursor_of(at_));
    return;
  }
  FeederSettings feeding = training_feeder_settings(context_);
  feeding.before_failing = [this] { save_before_failing(); };
  auto feeder = std::make_unique<Feeder>(rank_, feeding, run_.task().dataset(Split::kTrain), plan_.order,
                                         cursor_of(at_), last_step_ - at_.step());
  stepper_ = std::make_unique<DeviceStepper>(rank_, step_settings(context_), run_.task(), std::move(feeder),
                                             /*logs_memory=*/!std::exchange(measured_, true));
}

// The record gets the first learner's rates.
void TrainingLoop::set_rates(StepRecord& record) const {
  for (Learner* learner : run_.task().learners()) {
    const TrainerConfig& config = learner->schedule ? *learner->schedule : config_;
    const ScheduleEntry& schedule =
        learner->schedule ? find_named(context_.registry.schedules, "schedule", config.lr_scheduler_type())
                          : schedule_;
    for (int member = 0; member < at_.members_size(); ++member) {
      const double rate =
          learning_rate(schedule, config, member, at_.step(), record.epoch, last_step_,
                        plan_.order.steps_per_epoch(), at_.members(member).schedule().reductions());
      learner->optimizer.set_learning_rate(member, rate);
      if (member == std::ssize(record.members)) record.members.push_back({rate});
    }
    if (learner->average) learner->average->set_step(record.step);
  }
}

// Waits for the oldest step only if no more may be in flight, and for all of them only if the host is about
// to look at the weights. The count never depends on timing, so all ranks learn each status at one step.
TrainingLoop::Outcome TrainingLoop::settle(bool draining) {
  Outcome outcome;
  while (stepper_->in_flight() > (draining ? 0 : stepper_->capacity() - 1)) {
    StepResult result = stepper_->retire();
    outcome.flags = {outcome.flags.stop || result.flags.stop, outcome.flags.save || result.flags.save};
    std::vector<StepRecord::Member>& members = result.record.members;
    for (int index = 0; index < plan_.members; ++index)
      members[index].frozen = is_divergence(result.faults[index]) || at_.members(index).has_diverged_step();
    if (!outcome.divergence && std::ranges::all_of(members, &StepRecord::Member::frozen))
      outcome.divergence = result;
    draining = draining || outcome.divergence || outcome.flags != ControlFlags{};
    if (outcome.divergence) {
      rescuer_->note_diverged();
      continue;
    }

    freeze_diverged(result);
    if (result.ends_run) at_.set_stopped_before(last_step_);
    log_overflows(result);
    if (result.unlabelled && std::exchange(result.record.samples, 0) > 0 && rank_.host.rank() == 0)
      log::warn("step {}: no sample of the global batch has a label, so nothing has changed",
                result.record.step);
    rescuer_->note_retired(result.record, stepper_->capacity());
    rank_.activity.finish_step(result.record.step, result.record.samples * at_.members_size());
    if (claim_ && (result.record.ends_epoch || result.record.step == last_step_)) claim_->check();
    report(result.record);
  }
  return outcome;
}

void TrainingLoop::report(const StepRecord& record) {
  if (!reporter_) return;
  reporter_->step_finished(record);
  for (const Evaluation& evaluation : record.evaluations) reporter_->evaluated(at_, {evaluation});
}

// The device has already frozen the model at fault, and this freezes the member's other models.
void TrainingLoop::freeze_diverged(const StepResult& result) {
  for (int index = 0; index < at_.members_size(); ++index) {
    if (!is_divergence(result.faults[index])) continue;
    at_.mutable_members(index)->Clear();
    at_.mutable_members(index)->set_diverged_step(result.record.step);
    rescuer_->note_frozen(index, at_.members(index));
    for (Learner* learner : run_.task().learners()) learner->optimizer.freeze(index);
    if (rank_.host.rank() != 0) continue;
    log::warn("step {}: member {} ({}) has diverged, and is frozen: {}", result.record.step, index,
              describe_member(context_.config, index),
              describe_fault(result.faults[index].kind, result.record.members[index].loss, config_));
  }
}

void TrainingLoop::roll_back(const StepResult& divergence) {
  const std::string cause = describe_divergence(divergence, config_, rank_.host);
  run_.saver().finish_saves();
  if (claim_) claim_->check();
  reporter_.reset();
  if (at_.skipped_steps_size() >= config_.recovery_max_trials()) {
    start_log_->update(divergence.record.step, "diverged");
    throw end_of_training(cause, config_, at_.members_size());
  }

  const std::optional<Checkpoint> checkpoint = find_checkpoint(rank_, run_.folder());
  run_.load(checkpoint);
  RunState earlier = checkpoint ? checkpoint->manifest.state() : RunState();
  *earlier.mutable_skipped_steps() = at_.skipped_steps();
  earlier.add_skipped_steps(divergence.record.step);
  if (rank_.host.rank() == 0) {
    log::warn("{}; rolling back to step {} to go on without that batch (trial {} of {})", cause,
              earlier.step(), earlier.skipped_steps_size(), config_.recovery_max_trials());
  }
  on_first_rank(rank_.host, [&] { CheckpointStore(config_.model_dir()).tidy(earlier.step()); });
  go_to(earlier);
  open_streams();
}

// An evaluation that fails must not cost the training before it. The next start begins with that evaluation.
std::optional<Evaluations> TrainingLoop::evaluate_or_save() {
  const Predictor* predictor = run_.task().predictor();
  stepper_->make_room(config_.eval_batch_size() > step_settings(context_).batches.most_rows() ||
                      (predictor != nullptr && predictor->has_user_metrics()));
  const RunState before = at_;
  try {
    return evaluate(run_, config_.global_batch_size(), at_, [this] { save_before_failing(); });
  } catch (const AgreedError&) {
    at_ = before;
    save_before_failing();
    throw;
  }
}

// Returns false if a stop request cut the evaluation short.
bool TrainingLoop::evaluate_and_report() {
  const std::optional<Evaluations> results = evaluate_or_save();
  if (!results) return false;
  at_.set_evaluation_fingerprint(plan_.evaluation_fingerprint);
  // The evaluation at a run's end does not count, so that going on from there equals one long run.
  for (int member = 0; schedule_.observe && ends(config_.validation_interval()) && member < plan_.members;
       ++member) {
    if (!at_.members(member).has_diverged_step())
      schedule_.observe(config_, member, (*results)[member].score,
                        *at_.mutable_members(member)->mutable_schedule());
  }
  if (claim_) claim_->check();
  export_if_best(context_, run_.saver(), at_, *results);
  rank_.activity.enter(Phase::kEvaluation);  // Otherwise a blocked log would get the export's io_timeout.
  if (reporter_) reporter_->evaluated(at_, *results);
  return true;
}

void TrainingLoop::save() {
  rank_.activity.enter(Phase::kCheckpoint);
  const bool is_new = std::exchange(saved_step_, at_.step()) != at_.step();
  if (is_new) run_.state().verify(at_.step());
  if (claim_) claim_->check();
  if (is_new && reporter_) reporter_->show(at_.step(), draw_pictures(run_.task()));
  at_.clear_rescued();
  at_.set_finished(finished());
  const Manifest manifest = plan_.manifest(at_, rank_.host.size());
  is_new ? run_.saver().save(manifest) : run_.saver().amend_save(manifest);
  start_log_->update(at_.step());
  last_save_ = Clock::now();
  if (reporter_) reporter_->restart_clock();
}

// All ranks call this when they are sound, although the job is about to fail.
void TrainingLoop::save_before_failing() {
  if (!settle(/*draining=*/true).divergence && at_.step() > 0) save();
  run_.saver().finish_saves();
}

bool TrainingLoop::has_ended() const {
  return std::max(at_.step(), at_.stopped_before()) >= last_step_ || out_of_patience(config_, at_);
}

// An interval of 0 means one epoch.
bool TrainingLoop::ends(std::int64_t interval) const {
  return (interval > 0 ? at_.step() % interval : at_.position()) == 0;
}

// The end of the run counts as the end of every interval.
bool TrainingLoop::every(std::int64_t interval) const {
  return at_.step() > 0 && (has_ended() || ends(interval));
}

bool TrainingLoop::evaluation_due() const {
  if (!mode_.reads_evaluation_data() || at_.evaluated_step() == at_.step()) return false;
  return mode_.evaluates == Registry::ModeEntry::Evaluates::kAtTheEnd ? has_ended()
                                                                      : every(config_.validation_interval());
}

}  // namespace lockstep
