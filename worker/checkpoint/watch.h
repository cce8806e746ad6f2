#pragma once

#include "worker/checkpoint/store.h"
#include "worker/rank/requests.h"
#include "worker/tasks/context.h"

namespace lockstep {

// Follows the checkpoints of another job, in order. It writes nothing there.
class CheckpointWatch {
 public:
  // Passes over the steps up to `after`.
  CheckpointWatch(const Context& context, const Requests& requests, fs::path run_folder, std::int64_t after);

  // Waits for the next one, whose files rank 0 then holds in memory, safe from the job's clean-up. Empty,
  // with a line that says why, once the job has ended, at the timeout, or on a request to stop. Collective.
  std::optional<Checkpoint> next();
  // After that.
  ExitCode exit_code() const { return stopped_ ? ExitCode::kStopped : ExitCode::kDone; }

 private:
  std::optional<Checkpoint> look();

  const Context& context_;
  const Requests& requests_;
  fs::path folder_;
  std::int64_t after_;
  bool stopped_ = false;
};

}  // namespace lockstep
