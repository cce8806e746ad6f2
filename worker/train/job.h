#pragma once

#include <functional>
#include <set>
#include <string>

#include "worker/rank/rank.h"
#include "worker/rank/requests.h"
#include "worker/tasks/registry.h"

namespace lockstep {

// A Job holds what the session lends to a mode, and a mode to each of its runs.
struct Job {
  const Registry& registry;
  Rank rank;
  Requests& requests;
  int ranks_on_host;
  std::string resources;  // This describes the rank's device and cores for the log.
  // Points the log and the ranks' addresses at --model_dir. Rank 0 calls it once that folder is the job's.
  std::function<void()> publish;
  std::set<std::string> fast_types;  // Every rank's device is fast in the 16-bit types of these names.
};

}  // namespace lockstep
