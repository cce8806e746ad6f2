#pragma once

#include <memory>

#include "base/files.h"
#include "proto/layers.h"
#include "proto/manifest.h"
#include "worker/core/metrics.h"
#include "worker/rank/requests.h"
#include "worker/tasks/context.h"

namespace lockstep {

class ReplicatedState;
class Task;
class TrainingLoop;

// One configuration's task, from its data to its run folder. It refuses bad input before any file is changed.
// Every method is collective, and whatever a collective may use is a member, and so outlives a throw.
class Run {
 public:
  // `job` lends all but the configuration. `resources` describes this rank's place, for the log.
  Run(Configuration configuration, const Context& job, Requests& requests, std::string resources);
  ~Run();

  struct TrainOptions {
    std::function<void()> on_start;    // on rank 0, once the run folder is ours
    std::int64_t schedule_epochs = 0;  // the length that the rate's schedule assumes, if not the run's
    bool is_part = false;              // of a larger job, which holds the folder above
  };
  ExitCode train(const TrainOptions& options);
  ExitCode evaluate_only();
  ExitCode evaluate_continuously();
  ExitCode time_loader();

  // After train().
  const RunState& state() const;
  // An estimate of the device's memory that one more member would take.
  std::int64_t bytes_per_member();

 private:
  void open_task();
  void import();
  void fit_to(const std::optional<Manifest>& stored);
  void log_results(const RunState& state, const Evaluations& results) const;

  Configuration configuration_;
  Requests& requests_;
  std::string resources_;
  Descriptor folder_lock_;
  std::optional<Model> imported_;
  Context context_;
  std::unique_ptr<Task> task_;
  std::unique_ptr<ReplicatedState> state_;
  std::unique_ptr<TrainingLoop> loop_;
};

// Makes the folder if need be. Not collective.
Descriptor lock_run_folder(const fs::path& folder, bool is_part = false);

// Throws on all ranks unless each has the same lines.
void check_same_on_all_ranks(Communicator& host, const std::string& own);

}  // namespace lockstep
