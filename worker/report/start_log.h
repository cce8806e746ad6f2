#pragma once

#include "base/files.h"
#include "job/run_folder.h"
#include "proto/control.pb.h"
#include "worker/rank/rank.h"

namespace lockstep {

// This start's file in starts/: its steps, and where each rank's time went. Every method is collective.
class StartLog {
 public:
  StartLog(const Rank& rank, const RunFolder& folder, std::int64_t step);

  // `ending` is empty while it goes on.
  void update(std::int64_t step, std::string_view ending = "");

 private:
  Rank rank_;
  Activity::PhaseSeconds before_;  // a search makes many starts in one process
  fs::path file_;                  // on rank 0
  Start start_;
};

}  // namespace lockstep
