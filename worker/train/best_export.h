#pragma once

#include "worker/train/replicated_state.h"

namespace lockstep {

// Writes export/best for each member whose evaluation beats the one that the folder's info.json tells of.
// That file is the only memory, so it serves a restart and a separate evaluation job alike. Collective.
void export_if_best(const Context& context, ReplicatedState& weights, const RunState& state,
                    const Evaluations& results);

// For a run that starts afresh, whose first evaluation is its best so far.
void forget_best(const Config& config);

}  // namespace lockstep
