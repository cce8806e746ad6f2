#pragma once

#include <optional>

#include "base/error.h"
#include "worker/rank/profiler.h"
#include "worker/report/reporter.h"
#include "worker/report/start_log.h"
#include "worker/step/stepper.h"
#include "worker/train/evaluation.h"
#include "worker/train/folder_lock.h"
#include "worker/train/plan.h"
#include "worker/train/rescuer.h"

namespace lockstep {

// This loop trains a task from the plan's start to the end of the run, a step at each call. Every decision in
// it rests on values that all ranks share, which is what keeps their collectives in one order.
//
//   for (loop.start(); loop.has_steps_left();) loop.step();
//   return loop.finish();
class TrainingLoop {
 public:
  TrainingLoop(Run& run, RunPlan plan);

  // Call start() after the run's state is loaded. Every rank makes the same calls to start(),
  // has_steps_left(), step() and finish(), and none after one has thrown.
  void start();
  bool has_steps_left() const { return !stopping_ && !has_ended(); }
  // Trains on one global batch, and then evaluates, saves or rolls back if that is due.
  void step() {
    begin_step();
    end_step();
  }
  ExitCode finish();

  // Python computes between the two halves of step(). The record has no samples if the step is to be skipped.
  const StepRecord& begin_step();
  void end_step(std::int64_t tokens = 0);
  // Saves and stops in place of end_step(), for a step that has changed nothing.
  void cancel_step();
  // If `error` means a lost rank, a survivor saves the last finished step, and the watchdog ends the process.
  void rescue(const Error& error);
  // After the user's code has failed on any rank, each undoes its unfinished step. One that can then saves by
  // itself. `control` must be free of the step's collectives. Collective.
  void save_after_failure(Communicator& control);

  // A run that is finished needs no call to start(), step() or finish().
  bool finished() const { return has_ended() && !evaluation_due() && !at_.rescued(); }
  std::int64_t last_step() const { return last_step_; }
  const RunPlan& plan() const { return plan_; }
  const RunState& state() const { return at_; }

 private:
  struct Outcome {
    ControlFlags flags;
    std::optional<StepResult> divergence;
  };

  void rescuing(const std::function<void()>& work);
  void go_to(const RunState& state);
  void open_streams();
  void set_rates(StepRecord& record) const;
  void drain();
  Outcome settle(bool draining);
  void report(const StepRecord& record);
  void freeze_diverged(const StepResult& result);
  void roll_back(const StepResult& divergence);
  bool evaluate_and_report();
  std::optional<Evaluations> evaluate_or_save();
  void save();
  void save_before_failing();

  bool has_ended() const;
  bool ends(std::int64_t interval) const;
  bool every(std::int64_t interval) const;
  bool evaluation_due() const;
  bool checkpoint_due() const { return every(config_.checkpoint_interval()); }
  bool checksum_due() const { return at_.step() % config_.checksum_interval() == 0; }

  Run& run_;
  const Context& context_;
  const Rank& rank_;
  const RunPlan plan_;
  const TrainerConfig& config_;  // The plan's configuration has more settled than the context's.
  const ScheduleEntry& schedule_;
  const Registry::ModeEntry& mode_;

  RunState at_;  // This state counts launched steps, which may still be in flight.
  std::int64_t last_step_ = 0;
  std::optional<std::int64_t> saved_step_;  // The loop saved this step last.
  bool stopping_ = false;
  bool measured_ = false;
  Clock::time_point last_save_ = Clock::now();
  // Only rank 0 has a reporter and a claim.
  std::optional<Reporter> reporter_;
  std::optional<FolderClaim> claim_;
  std::unique_ptr<StartLog> start_log_;
  Profiler profiler_;
  BatchExtent batch_{};  // The step that has begun has this batch and this record.
  StepRecord record_;
  std::unique_ptr<Stepper> stepper_;
  std::unique_ptr<Rescuer> rescuer_;
};

}  // namespace lockstep
