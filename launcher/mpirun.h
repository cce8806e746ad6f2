#pragma once

#include <string>

#include "launcher/placement.h"
#include "launcher/process.h"

// The command line of one start, for Open MPI 4.1 or 5.
namespace lockstep {

// `hostfile` is where to_hostfile(placement.hosts) will stand. Throws bad input for another MPI's mpirun.
Command mpirun_command(const LaunchOptions& options, const Placement& placement, const std::string& hostfile);

// Version 4.1 gives this host the first ranks, wherever it is listed.
Hosts in_mpiruns_order(Hosts hosts);

// The program as every host should call it: one of ours by its full path, since ssh does not bring PATH
// along.
std::string program_path(const LaunchOptions& options);

}  // namespace lockstep
