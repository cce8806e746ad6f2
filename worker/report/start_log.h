#pragma once

#include "base/files.h"
#include "job/run_folder.h"
#include "proto/control.pb.h"
#include "worker/rank/rank.h"

namespace lockstep {

// Writes this start's steps, and where each rank's time went, to starts/. Every method is collective.
class StartLog {
 public:
  StartLog(const Rank& rank, const RunFolder& folder, std::int64_t step);

  // `ending` is empty while the job is still running.
  void update(std::int64_t step, std::string_view ending = "");

 private:
  Rank rank_;
  Activity::PhaseSeconds before_;  // Earlier time is subtracted, as a search makes many starts in a process.
  fs::path file_;                  // Only rank 0 has a file.
  Start start_;
};

}  // namespace lockstep
