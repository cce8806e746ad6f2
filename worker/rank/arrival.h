#pragma once

#include <memory>
#include <string>

#include "collectives/mpi/world.h"

namespace lockstep {

struct JoinSettings {
  Seconds timeout;
  std::string network_interface;  // MPI chooses when it is empty
  bool shared_memory;             // for sums within a host
};

// Starts MPI, within the timeout. Otherwise ends the process, saying who never came or that the
// network is at fault.
std::unique_ptr<World> join_job(const JoinSettings& settings);

}  // namespace lockstep
