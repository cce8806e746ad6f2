#pragma once

#include "job/manifest.h"
#include "proto/config.pb.h"

namespace lockstep {

// At the end of an array's run: logs its members from best to worst, and writes eval.csv and convergence.csv.
void report_members(const Config& config, const RunState& state);

}  // namespace lockstep
