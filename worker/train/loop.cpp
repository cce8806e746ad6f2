#include "worker/train/loop.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "base/log.h"
#include "base/names.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "job/run_folder.h"
#include "proto/members.h"
#include "worker/checkpoint/frozen_file.h"
#include "worker/checkpoint/watch.h"
#include "worker/optim/schedule.h"
#include "worker/rank/readings.h"
#include "worker/report/ranking.h"
#include "worker/tasks/settings.h"
#include "worker/train/best_export.h"

namespace lockstep {
namespace {

bool is_divergence(const Fault& fault) { return fault.kind > StepStatus::Fault::kOverflow; }

std::string describe_fault(StepStatus::Fault fault, double loss, const TrainerConfig& config) {
  switch (fault) {
    case StepStatus::Fault::kLossNotFinite: return "the loss is not finite";
    case StepStatus::Fault::kLossTooLarge:
      return fmt::format("the loss {:g} is over --loss_upper_bound {:g}", loss, config.loss_upper_bound());
    default: return "a gradient or buffer is not finite";
  }
}

ProfilerSettings profiler_settings(const Config& config) {
  const RuntimeConfig& runtime = config.runtime();
  return {runtime.profile_step(), runtime.profile_steps(), runtime.profile_operators(),
          runtime.metrics_debug(), config.trainer().model_dir()};
}

void log_overflows(const StepResult& result) {
  for (std::size_t member = 0; member < result.faults.size(); ++member) {
    if (result.faults[member].kind != StepStatus::Fault::kOverflow) continue;
    log::info("step {}: float16 overflowed, so the update {}was skipped", result.record.step,
              result.faults.size() > 1 ? fmt::format("of member {} ", member) : "");
  }
}

// What a finished solo run leaves is an ordinary state dict.
void complete_exports(const RunFolder& folder) {
  for (const fs::path& file : {folder.latest_export() / kModelFile, folder.best_export() / kModelFile}) {
    if (fs::exists(file) && read_metadata(InputFile(file).map().view).contains(kFrozenKey))
      WholeWeights::of(file).write(file);
  }
}

}  // namespace

TrainingLoop::TrainingLoop(Run& run, RunPlan plan)
    : run_(run),
      context_(run.context()),
      plan_(std::move(plan)),
      config_(plan_.config.trainer()),
      schedule_(find_named(context_.registry.schedules, "schedule", config_.lr_scheduler_type())),
      mode_(context_.mode()),
      profiler_(context_.rank, profiler_settings(plan_.config)) {
  go_to(plan_.start);
}

ExitCode TrainingLoop::run() {
  on_first_rank(context_.rank.host, [this] { claim_.emplace(run_.folder()); });
  run_.saver().prepare_saves(claim_);
  start_log_ = std::make_unique<StartLog>(context_.rank, run_.folder(), at_.step());
  open_streams();
  Rescue& rescuing = run_.job().requests.rescue();
  std::optional<Rescue::Offer> offer(rescuing);
  context_.rank.peers.defer_abort(true);
  const auto abort_if_failed = c10::make_scope_exit([this] { context_.rank.peers.defer_abort(false); });
  try {
    train();
    run_.saver().finish_saves();
  } catch (const Error& error) {
    // A data process that is lost has the same exit code, and its error is this rank's to report.
    const bool lost_a_rank =
        error.code() == ExitCode::kRankLost &&
        (context_.rank.host.failed() || context_.rank.peers.failed() || rescuing.is_asked());
    if (lost_a_rank) offer->serve([this] { return rescue(); });
    throw;
  }
  offer.reset();
  reporter_.reset();
  start_log_->update(at_.step(), finished() ? "finished" : "stopped");
  if (finished()) return conclude();
  log::info("stopped on request after the checkpoint of step {}; the same command goes on", at_.step());
  return ExitCode::kStopped;
}

void TrainingLoop::train() {
  bool stopping = false;
  if (evaluation_due() || has_ended()) {  // the last start ended before it had done with its last step
    stopping = evaluation_due() && !evaluate_and_report();
    save();
  }
  while (!stopping && !has_ended()) {
    launch_step();
    const Outcome outcome = settle(evaluation_due() || checkpoint_due() || checksum_due());
    if (outcome.divergence) {
      roll_back(*outcome.divergence);
      continue;
    }
    stopping = outcome.flags.stop;
    if (!stopping && evaluation_due()) {
      if (outcome.flags.save || checkpoint_due()) save();  // first, since an evaluation may fail or be killed
      stopping = !evaluate_and_report();
    }
    if (stopping || outcome.flags.save || checkpoint_due()) {
      save();
    } else if (checksum_due()) {
      run_.state().verify(at_.step());
    }
  }
  profiler_.finish();
}

void TrainingLoop::go_to(const RunState& state) {
  at_ = state;
  saved_step_.reset();
  while (at_.members_size() < plan_.members) at_.add_members();
  const Cursor cursor = plan_.order.usable(cursor_of(state));
  at_.set_epoch(cursor.epoch);
  at_.set_position(cursor.position);
  last_step_ = last_step(config_, plan_.order, at_);
  context_.rank.activity.set_step(at_.step());
}

// Streams are new after a rollback too: the loader has read ahead, and a recorded step reads the old one's
// memory.
void TrainingLoop::open_streams() {
  on_first_rank(context_.rank.host, [&] {
    const LogCut cut{at_.step(), at_.epoch() + (at_.step() >= last_step_ ? 1 : 0), !evaluation_due(),
                     at_.last_metrics()};
    reporter_.emplace(ReportSettings{run_.folder(), plan_.members, config_.log_steps()}, cut,
                      RunExtent{last_step_, plan_.order.samples_per_epoch()});
  });
  at_.clear_last_metrics();
  latest_records_.clear();
  for (int member = 0; member < at_.members_size(); ++member) {
    if (!at_.members(member).has_diverged_step()) continue;
    for (Learner* learner : run_.task().learners()) learner->optimizer.freeze(member);
  }
  stepper_ = std::make_unique<Stepper>(context_.rank, step_settings(context_), run_.task());
  FeederSettings feeding = training_feeder_settings(context_);
  feeding.before_failing = [this] { save_before_failing(); };
  feeder_ = std::make_unique<Feeder>(context_.rank, feeding, run_.task().dataset(Split::kTrain), plan_.order,
                                     cursor_of(at_), last_step_ - at_.step());
}

void TrainingLoop::launch_step() {
  context_.rank.activity.enter(Phase::kLoading);
  profiler_.before_step(at_.step() + 1, at_.position() == 0);
  const std::int64_t skipped_before = feeder_->skipped();
  std::vector<DeviceBatch> slices = feeder_->next_slices();
  at_.set_skipped_files(at_.skipped_files() + feeder_->skipped() - skipped_before);
  const Cursor cursor = slices.front().cursor;
  const Cursor next = slices.front().next;
  StepRecord record{.step = at_.step() + 1,
                    .epoch = cursor.epoch,
                    .samples = slices.front().global_size,
                    .epoch_samples = cursor.position + slices.front().positions,
                    .ends_epoch = next.epoch != cursor.epoch};
  for (int member = 0; member < at_.members_size(); ++member)
    record.members.push_back(
        {learning_rate(schedule_, config_, member, at_.step(), cursor.epoch, last_step_,
                       plan_.order.steps_per_epoch(), at_.members(member).schedule().reductions())});
  // A step without samples changes nothing, but still carries the ranks' control flags.
  if (std::ranges::count(at_.skipped_steps(), record.step) > 0) {
    record.samples = 0;
    for (DeviceBatch& slice : slices) slice = {.fields = slice.fields.rows(0, 0), .cursor = slice.cursor};
  }

  run_.saver().check_saves();
  if (context_.rank.host.rank() == 0 && config_.checkpoint_seconds() > 0 &&
      since(last_save_).count() > config_.checkpoint_seconds()) {
    last_save_ = Clock::now();
    run_.job().requests.ask_to_save();
  }
  launch_measuring([&] { stepper_->launch(slices, record, run_.job().requests.take()); });
  at_.set_step(record.step);
  at_.set_epoch(next.epoch);
  at_.set_position(next.position);
  launched_.push_back(at_);
}

// Only a real step shows what the activations take, so the first one is measured.
void TrainingLoop::launch_measuring(const std::function<void()>& launch) {
  Device& device = context_.rank.device;
  const std::vector<Learner*> learners = run_.task().learners();
  if (std::exchange(measured_, true)) return explaining_memory(device, learners, launch);
  device.reset_peak();
  const std::int64_t before = device.memory_use().now;
  explaining_memory(device, learners, launch);
  const MemoryUse use = device.memory_use();
  log::info("rank 0 has {} of memory: {}, activations {}", size_text(use.limit),
            footprint_of(learners).text(), size_text(use.peak - before));
}

// Waits for the oldest step only if no more may be in flight, and for all of them only if the host is about
// to look at the weights. The count never depends on timing, so all ranks learn each verdict at one step.
TrainingLoop::Outcome TrainingLoop::settle(bool draining) {
  Outcome outcome;
  while (stepper_->in_flight() > (draining ? 0 : stepper_->capacity() - 1)) {
    StepResult result = stepper_->retire();
    retired_ = std::move(launched_.front());
    launched_.pop_front();
    outcome.flags = {outcome.flags.stop || result.flags.stop, outcome.flags.save || result.flags.save};
    std::vector<StepRecord::Member>& members = result.record.members;
    for (int index = 0; index < plan_.members; ++index)
      members[index].frozen = is_divergence(result.faults[index]) || at_.members(index).has_diverged_step();
    if (!outcome.divergence && std::ranges::all_of(members, &StepRecord::Member::frozen))
      outcome.divergence = result;
    draining = draining || outcome.divergence || outcome.flags != ControlFlags{};
    if (outcome.divergence) {
      retired_.reset();
      continue;
    }

    freeze_diverged(result);
    log_overflows(result);
    if (result.unlabelled && std::exchange(result.record.samples, 0) > 0 && context_.rank.host.rank() == 0)
      log::warn("step {}: no sample of the global batch has a label, so nothing has changed",
                result.record.step);
    context_.rank.activity.finish_step(result.record.step, result.record.samples * at_.members_size());
    if (claim_ && (result.record.ends_epoch || result.record.step == last_step_)) claim_->check();
    if (reporter_) reporter_->step_finished(result.record);
    latest_records_.push_back(std::move(result.record));
    if (latest_records_.size() > stepper_->capacity()) latest_records_.pop_front();
  }
  return outcome;
}

// The device has frozen the model at fault already; a member's other models follow.
void TrainingLoop::freeze_diverged(const StepResult& result) {
  for (int index = 0; index < at_.members_size(); ++index) {
    if (!is_divergence(result.faults[index])) continue;
    at_.mutable_members(index)->Clear();
    at_.mutable_members(index)->set_diverged_step(result.record.step);
    if (retired_) *retired_->mutable_members(index) = at_.members(index);
    for (RunState& state : launched_) *state.mutable_members(index) = at_.members(index);
    for (Learner* learner : run_.task().learners()) learner->optimizer.freeze(index);
    if (context_.rank.host.rank() != 0) continue;
    log::warn("step {}: member {} ({}) has diverged, and is frozen: {}", result.record.step, index,
              describe_member(context_.config, index),
              describe_fault(result.faults[index].kind, result.record.members[index].loss, config_));
  }
}

void TrainingLoop::roll_back(const StepResult& divergence) {
  const auto fault = std::ranges::find_if(divergence.faults, is_divergence);
  const double loss = divergence.record.members[fault - divergence.faults.begin()].loss;
  const std::string cause = fmt::format("rank {} on {}, step {}: {}", fault->blamed_rank,
                                        gather_texts(context_.rank.host, host_name())[fault->blamed_rank],
                                        divergence.record.step, describe_fault(fault->kind, loss, config_));
  run_.saver().finish_saves();
  if (claim_) claim_->check();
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

  const std::optional<Checkpoint> checkpoint = find_checkpoint(context_.rank, run_.folder());
  run_.load(checkpoint);
  RunState earlier = checkpoint ? checkpoint->manifest.state() : RunState();
  *earlier.mutable_skipped_steps() = at_.skipped_steps();
  earlier.add_skipped_steps(divergence.record.step);
  if (context_.rank.host.rank() == 0) {
    log::warn("{}; rolling back to step {} to go on without that batch (trial {} of {})", cause,
              earlier.step(), earlier.skipped_steps_size(), config_.recovery_max_trials());
  }
  on_first_rank(context_.rank.host, [&] { CheckpointStore(config_.model_dir()).tidy(earlier.step()); });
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

// Returns false if a stop cut it short.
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
  context_.rank.activity.enter(Phase::kEvaluation);  // or a blocked log would get the export's io_timeout
  if (reporter_) reporter_->evaluated(at_, *results);
  return true;
}

void TrainingLoop::save() {
  context_.rank.activity.enter(Phase::kCheckpoint);
  const bool is_new = std::exchange(saved_step_, at_.step()) != at_.step();
  if (is_new) run_.state().verify(at_.step());
  if (claim_) claim_->check();
  if (is_new && reporter_) reporter_->show(at_.step(), draw_pictures(run_.task()));
  at_.clear_rescued();
  at_.set_finished(finished());
  const Manifest manifest = plan_.manifest(at_, context_.rank.host.size());
  is_new ? run_.saver().save(manifest) : run_.saver().amend_save(manifest);
  start_log_->update(at_.step());
  last_save_ = Clock::now();
  if (reporter_) reporter_->restart_clock();
}

// On all ranks, which are sound although the job is about to fail.
void TrainingLoop::save_before_failing() {
  if (!settle(/*draining=*/true).divergence && at_.step() > 0) save();
  run_.saver().finish_saves();
}

// On one survivor, after a throw has cut the loop short. Returns whether it has written a checkpoint.
bool TrainingLoop::rescue() try {
  context_.rank.activity.heartbeat().set_waiting(false);
  context_.rank.activity.enter(Phase::kCheckpoint);
  if (!stepper_->undo_unfinished_steps()) throw failure("{}", kHalfApplied);
  settle(/*draining=*/true);
  if (!retired_) return false;
  RunState state = *retired_;
  state.set_finished(false);
  state.set_rescued(true);
  for (const StepRecord& record : latest_records_) {
    if (is_logged(record, config_.log_steps(), last_step_))
      state.mutable_last_metrics()->append(train_lines(record, status_of(context_.rank.activity, 0).rate()));
  }
  const bool saved = run_.saver().save_alone(plan_.manifest(state, context_.rank.host.size()));
  log::warn("{} step {}, the last that was finished",
            saved ? fmt::format("rank {} has saved", context_.rank.host.rank()) : "a checkpoint already has",
            state.step());
  return saved;
} catch (const std::exception& error) {
  log::warn("the survivors can't save, so the run will go on from its last checkpoint: {}",
            first_line(error));
  return false;
}

bool TrainingLoop::has_ended() const { return at_.step() >= last_step_ || out_of_patience(config_, at_); }

// An interval of 0 is each epoch.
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

ExitCode TrainingLoop::conclude() const {
  const std::string best =
      at_.has_best_accuracy() ? fmt::format("; best accuracy {:.2f}%", at_.best_accuracy()) : "";
  const fs::path folder = run_.folder().latest_export();
  on_first_rank(context_.rank.host, [this] {
    at_.members_size() > 1 ? report_members(context_.config, at_) : complete_exports(run_.folder());
  });
  if (at_.skipped_files() > 0)
    log::info("bad files were left out of training {}", count_of(at_.skipped_files(), "time"));
  if (at_.step() < last_step_) {
    log::info("stopped early: {} in a row did not improve ({}); the best weights are in {}",
              count_of(config_.early_stopping_patience(), "evaluation"), at_.criterion(),
              run_.folder().best_export().string());
  }
  log::info("finished at step {}{}; the weights are in {}", at_.step(), best,
            (at_.members_size() > 1 ? folder : folder / kModelFile).string());
  return judge_accuracy(context_.rank.host, at_.best_accuracy(), config_.target_accuracy());
}

}  // namespace lockstep
