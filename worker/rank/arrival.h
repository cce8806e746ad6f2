#pragma once

#include <memory>
#include <string>

#include "collectives/mpi/world.h"

namespace lockstep {

struct JoinSettings {
  Seconds timeout;
  std::string network_interface;  // MPI chooses the interface if this is empty.
  bool shared_memory;             // Reductions within a host may use shared memory.
};

// Starts MPI. At the timeout, it ends the process and names the missing ranks or blames the network.
std::unique_ptr<World> join_job(const JoinSettings& settings);

}  // namespace lockstep
