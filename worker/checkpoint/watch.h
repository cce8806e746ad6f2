#pragma once

#include "worker/checkpoint/store.h"
#include "worker/rank/rank.h"
#include "worker/rank/requests.h"

namespace lockstep {

// Returns the newest good checkpoint, with its files only on rank 0. This is a collective call.
std::optional<Checkpoint> find_checkpoint(const Rank& rank, const RunFolder& folder);

// Follows the checkpoints of another job in order, and writes nothing to that job's folder.
class CheckpointWatch {
 public:
  // Skips the steps up to `after`, and waits up to `timeout` for each checkpoint.
  CheckpointWatch(const Rank& rank, const Requests& requests, fs::path run_folder, std::int64_t after,
                  Seconds timeout);

  // Waits for the next checkpoint, whose files rank 0 then holds safe from pruning. Returns nothing, and logs
  // why, once the job has ended, at the timeout, or on a request to stop. This is a collective call.
  std::optional<Checkpoint> next();
  // Returns the code that this job should exit with, once next() has returned nothing.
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
