#pragma once

#include <memory>

#include "collectives/mpi/world.h"
#include "proto/config.pb.h"

namespace lockstep {

// Starts MPI, within collective_timeout. Otherwise ends the process, saying who never came or that the
// network is at fault.
std::unique_ptr<World> join_job(const RuntimeConfig& runtime);

}  // namespace lockstep
