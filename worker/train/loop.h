#pragma once

#include <deque>
#include <optional>

#include "base/error.h"
#include "worker/rank/profiler.h"
#include "worker/report/reporter.h"
#include "worker/report/start_log.h"
#include "worker/step/stepper.h"
#include "worker/train/evaluation.h"
#include "worker/train/folder_lock.h"
#include "worker/train/plan.h"
#include "worker/train/run.h"

namespace lockstep {

// Trains a task from the plan's start to the end of the run. Every decision in it rests on values that all
// ranks share, which is what keeps their collectives in one order.
class TrainingLoop {
 public:
  TrainingLoop(Run& run, RunPlan plan);

  bool finished() const { return has_ended() && !evaluation_due() && !at_.rescued(); }
  // The state must have been loaded, unless the run is finished.
  ExitCode run();
  ExitCode conclude() const;
  const RunPlan& plan() const { return plan_; }
  const RunState& state() const { return at_; }

 private:
  struct Outcome {
    ControlFlags flags;
    std::optional<StepResult> divergence;
  };

  void train();
  void go_to(const RunState& state);
  void open_streams();
  void launch_step();
  void launch_measuring(const std::function<void()>& launch);
  Outcome settle(bool draining);
  void freeze_diverged(const StepResult& result);
  void roll_back(const StepResult& divergence);
  bool evaluate_and_report();
  std::optional<Evaluations> evaluate_or_save();
  void save();
  void save_before_failing();
  bool rescue();

  bool has_ended() const;
  bool ends(std::int64_t interval) const;
  bool every(std::int64_t interval) const;
  bool evaluation_due() const;
  bool checkpoint_due() const { return every(config_.checkpoint_interval()); }
  bool checksum_due() const { return at_.step() % config_.checksum_interval() == 0; }

  Run& run_;
  const Context& context_;
  const RunPlan plan_;
  const TrainerConfig& config_;  // the plan's
  const ScheduleEntry& schedule_;
  const Registry::ModeEntry& mode_;

  RunState at_;  // counts the steps that were launched
  // For a rescue: at_ as the launch of each step in flight left it, and as that of the last retired one did.
  // They lack any later evaluation, which rank 0 may never report.
  std::deque<RunState> launched_;
  std::optional<RunState> retired_;
  std::deque<StepRecord> latest_records_;  // as many as rank 0's log may be behind
  std::int64_t last_step_ = 0;
  std::optional<std::int64_t> saved_step_;  // by this loop
  bool measured_ = false;
  Clock::time_point last_save_ = Clock::now();
  std::optional<Reporter> reporter_;  // on rank 0
  std::optional<FolderClaim> claim_;  // likewise
  std::unique_ptr<StartLog> start_log_;
  Profiler profiler_;
  std::unique_ptr<Feeder> feeder_;
  std::unique_ptr<Stepper> stepper_;
};

}  // namespace lockstep
