#pragma once

#include "job/manifest.h"
#include "proto/config.pb.h"

namespace lockstep {

// Returns the members from best to worst: by their last evaluation, or without one by their last training
// loss.
std::vector<int> rank_members(const Config& config, const RunState& state);

// Logs a finished model array's members from best to worst, and writes eval.csv and convergence.csv.
void report_members(const Config& config, const RunState& state);

}  // namespace lockstep
