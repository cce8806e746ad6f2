#pragma once

#include "job/manifest.h"
#include "worker/train/run.h"

namespace lockstep {

// Completes the folder of a finished run, tells the user where its weights are, and judges its accuracy.
// `config` is the plan's, and a run that ends before `last_step` has stopped early. Collective.
ExitCode conclude(const Run& run, const Config& config, const RunState& state, std::int64_t last_step);

// Writes the result.json of `folder`, which names one member of the run that `trained` describes. In a
// search, that run is one of its arrays.
void write_result(const RunFolder& folder, const Config& trained, int member);

}  // namespace lockstep
