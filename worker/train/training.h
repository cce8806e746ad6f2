#pragma once

#include "worker/train/loop.h"

namespace lockstep {

// A Training takes a run from its configuration to its folder. It refuses bad input before it changes a file.
class Training {
 public:
  struct Options {
    bool is_part = false;              // A part belongs to a larger job, which holds the parent folder.
    std::int64_t schedule_epochs = 0;  // Unless it is 0, the schedule assumes this length, and not the run's.
  };

  explicit Training(const Job& job) : job_(job) {}

  // Starts or resumes the run. Call it only once. Collective.
  ExitCode run(const Configuration& given, const Options& options);
  // Does what run() does before it starts the loop. Returns the exit code if the run is finished already.
  std::optional<ExitCode> open(const Configuration& given, const Options& options);
  // These two exist once open() has returned.
  TrainingLoop& loop() const { return *loop_; }
  const Run& opened_run() const { return *run_; }
  // Returns the state in which run() has left the run.
  const RunState& state() const { return loop_->state(); }

 private:
  ExitCode conclude_finished_run(const std::optional<Checkpoint>& checkpoint);
  void lock(const RunFolder& folder, bool is_part);
  void prepare_folder(const RunPlan& plan, bool resuming) const;

  // These objects are members so that what a collective is using outlives a throw.
  const Job& job_;
  Descriptor folder_lock_;
  std::unique_ptr<Run> run_;
  std::unique_ptr<TrainingLoop> loop_;
};

}  // namespace lockstep
