#include "worker/train/rescuer.h"

#include <algorithm>

#include "base/log.h"
#include "collectives/exchange.h"
#include "worker/rank/readings.h"
#include "worker/report/reporter.h"

namespace lockstep {

Rescuer::Rescuer(Run& run, const RunPlan& plan)
    : run_(run), rank_(run.context().rank), plan_(plan), offer_(run.job().requests.rescue()) {
  rank_.peers.defer_abort(true);
}

Rescuer::~Rescuer() { rank_.peers.defer_abort(false); }

void Rescuer::note_retired(const StepRecord& record, std::size_t steps_in_flight) {
  retired_ = std::move(launched_.front());
  launched_.pop_front();
  latest_records_.push_back(record);
  if (latest_records_.size() > steps_in_flight) latest_records_.pop_front();
}

void Rescuer::note_diverged() {
  launched_.pop_front();
  retired_.reset();
  latest_records_.clear();
}

void Rescuer::note_frozen(int index, const RunState::Member& member) {
  for (RunState& state : launched_) *state.mutable_members(index) = member;
}

void Rescuer::save_if_a_rank_is_lost(const Error& error, std::int64_t last_step,
                                     const std::function<void()>& drain) {
  // A data process that is lost has the same exit code, and its error is this rank's to report.
  if (error.code() == ExitCode::kRankLost &&
      (rank_.host.failed() || rank_.peers.failed() || run_.job().requests.rescue().is_asked()))
    offer_.serve([&] { return save(last_step, drain); });
}

void Rescuer::save_on_any_rank(Communicator& control, std::int64_t last_step,
                               const std::function<void()>& drain) {
  std::exception_ptr obstacle;
  try {
    rank_.activity.enter(Phase::kCheckpoint);
    run_.saver().wait_for_write();
    drain();
  } catch (const std::exception&) {
    obstacle = std::current_exception();
  }
  const std::vector steps = gather_values(control, obstacle || !retired_ ? -1 : retired_->step());
  if (std::ranges::max_element(steps) - steps.begin() == control.rank()) {
    save(last_step, [&] {
      if (obstacle) std::rethrow_exception(obstacle);
    });
  }
  any_rank(control, false);  // The first rank that exits would end the one that saves.
}

// Returns whether a checkpoint was written.
bool Rescuer::save(std::int64_t last_step, const std::function<void()>& drain) try {
  rank_.activity.heartbeat().set_waiting(false);
  rank_.activity.enter(Phase::kCheckpoint);
  drain();
  if (!retired_) return false;
  RunState state = *retired_;
  state.set_finished(false);
  state.set_rescued(true);
  for (const StepRecord& record : latest_records_) {
    if (is_logged(record, plan_.config.trainer().log_steps(), last_step))
      state.mutable_last_metrics()->append(train_lines(record, status_of(rank_.activity, 0).rate()));
  }
  const bool saved = run_.saver().save_alone(plan_.manifest(state, rank_.host.size()));
  log::warn("{} step {}, the last that was finished",
            saved ? fmt::format("rank {} has saved", rank_.host.rank()) : "a checkpoint already has",
            state.step());
  return saved;
} catch (const std::exception& error) {
  log::warn("the survivors can't save, so the run will go on from its last checkpoint: {}",
            first_line(error));
  return false;
}

}  // namespace lockstep
