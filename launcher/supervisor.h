#pragma once

#include "launcher/options.h"

namespace lockstep {

// Runs the job to its end: stops it gently on a signal, restarts it after a failure, and resizes it when
// its hostfile changes. Returns the job's exit code.
int supervise(const LaunchOptions& options);

// Checks that each host is reachable and has this version, then has the workers examine the rest.
int doctor(LaunchOptions options);

}  // namespace lockstep
