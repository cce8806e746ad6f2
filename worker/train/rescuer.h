#pragma once

#include <deque>
#include <optional>

#include "worker/train/plan.h"
#include "worker/train/run.h"

namespace lockstep {

// While a rescuer lives, its rank offers to save the run if another rank is lost. The loop runs ahead of the
// device, so the rescuer keeps the run's state as each step left it, and saves that of the last step that
// finished.
class Rescuer {
 public:
  Rescuer(Run& run, const RunPlan& plan);
  ~Rescuer();

  // A step that has been launched is later either retired or found to have diverged, in order.
  void note_launched(const RunState& state) { launched_.push_back(state); }
  // Rank 0's log may be as many as `steps_in_flight` records behind, so those are kept for the checkpoint.
  void note_retired(const StepRecord& record, std::size_t steps_in_flight);
  void note_diverged();
  // A member that has diverged is frozen in every step that is still in flight.
  void note_frozen(int index, const RunState::Member& member);

  // If `error` means a lost rank, waits for the watchdogs to choose a survivor. The chosen one calls `drain`,
  // which must retire every step that was applied, and saves.
  void save_if_a_rank_is_lost(const Error& error, std::int64_t last_step, const std::function<void()>& drain);
  // Every rank calls `drain`. Of those for which it succeeds, the first that has got furthest saves.
  // Collective.
  void save_on_any_rank(Communicator& control, std::int64_t last_step, const std::function<void()>& drain);

 private:
  bool save(std::int64_t last_step, const std::function<void()>& drain);

  Run& run_;
  const Rank& rank_;
  const RunPlan& plan_;
  Rescue::Offer offer_;
  // These states lack any later evaluation, which rank 0 may never report.
  std::deque<RunState> launched_;
  std::optional<RunState> retired_;
  std::deque<StepRecord> latest_records_;
};

}  // namespace lockstep
