#pragma once

#include "job/manifest.h"
#include "proto/config.pb.h"

namespace lockstep {

// Logs a finished model array's members from best to worst, and writes eval.csv and convergence.csv.
void report_members(const Config& config, const RunState& state);

}  // namespace lockstep
