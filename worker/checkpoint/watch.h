#pragma once

#include "worker/checkpoint/store.h"
#include "worker/rank/rank.h"
#include "worker/rank/requests.h"

namespace lockstep {

// The run's newest good checkpoint: its manifest on every rank, and its files on rank 0. Collective.
std::optional<Checkpoint> find_checkpoint(const Rank& rank, const RunFolder& folder);

// Follows the checkpoints of another job, in order. It writes nothing there.
class CheckpointWatch {
 public:
  // Passes over the steps up to `after`, and waits up to `timeout` for each checkpoint.
  CheckpointWatch(const Rank& rank, const Requests& requests, fs::path run_folder, std::int64_t after,
                  Seconds timeout);

  // Waits for the next one, whose files rank 0 then holds, safe from the job's clean-up. Empty,
  // with a line that says why, once the job has ended, at the timeout, or on a request to stop. Collective.
  std::optional<Checkpoint> next();
  // What the job should end with, once next() has come back empty.
  ExitCode exit_code() const { return stopped_ ? ExitCode::kStopped : ExitCode::kDone; }

 private:
  std::optional<Checkpoint> look();

  Rank rank_;
  const Requests& requests_;
  fs::path folder_;
  std::int64_t after_;
  Seconds timeout_;
  bool stopped_ = false;
};

}  // namespace lockstep
