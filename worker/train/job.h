#pragma once

#include <functional>
#include <set>
#include <string>

#include "worker/rank/rank.h"
#include "worker/rank/requests.h"
#include "worker/tasks/registry.h"

namespace lockstep {

// What the session lends to a mode, and a mode to each of its runs.
struct Job {
  const Registry& registry;
  Rank rank;
  Requests& requests;
  int ranks_on_host;
  std::string resources;  // this rank's device and cores, for the log
  // Points the log and the ranks' addresses at --model_dir. Rank 0 calls it once that folder is the job's.
  std::function<void()> publish;
  std::set<std::string> fast_types;  // the 16-bit types that every rank's device is fast in, by name
};

}  // namespace lockstep
