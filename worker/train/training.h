#pragma once

#include "worker/train/loop.h"

namespace lockstep {

// A run that trains, from its configuration to its run folder. It refuses bad input before it changes a file.
class Training {
 public:
  struct Options {
    bool is_part = false;              // of a larger job, which holds the folder above
    std::int64_t schedule_epochs = 0;  // the length that the rate's schedule assumes, if not the run's
  };

  explicit Training(const Job& job) : job_(job) {}

  // Starts or resumes. Collective, and called once.
  ExitCode run(const Configuration& given, const Options& options);
  // Where run() has left it.
  const RunState& state() const { return loop_->state(); }

 private:
  ExitCode conclude_finished_run();
  void lock(const RunFolder& folder, bool is_part);
  void prepare_folder(const RunPlan& plan, bool resuming) const;

  // Members, so that what a collective is using outlives a throw.
  const Job& job_;
  Descriptor folder_lock_;
  std::unique_ptr<Run> run_;
  std::unique_ptr<TrainingLoop> loop_;
};

}  // namespace lockstep
