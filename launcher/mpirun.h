#pragma once

#include <string>

#include "launcher/placement.h"
#include "launcher/process.h"

// These functions build the command line of one start, for Open MPI 4.1 or 5.
namespace lockstep {

// mpirun starts each rank of a Python script as `trainrun kGuardFlag COMMAND`; job/guard.h says why.
constexpr std::string_view kGuardFlag = "--guard-rank";

// `hostfile` is the path that will hold to_hostfile(placement.hosts). Throws bad input for another MPI.
Command mpirun_command(const LaunchOptions& options, const Placement& placement, const std::string& hostfile);

// Reorders the hosts for Open MPI 4.1, which gives this host the first ranks wherever it is listed.
Hosts in_mpiruns_order(Hosts hosts);

// Returns the program for every host to run. A trainer gets its full path, since ssh does not forward PATH.
std::string program_path(const LaunchOptions& options);

}  // namespace lockstep
