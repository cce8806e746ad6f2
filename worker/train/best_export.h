#pragma once

#include "worker/train/replicated_state.h"

namespace lockstep {

// Writes export/best for each member whose evaluation beats the one that the folder's info.json tells of.
// That file is the only memory, so it serves a restart and a separate evaluation job alike. Collective.
void export_if_best(const Context& context, ReplicatedState& weights, const RunState& state,
                    const Evaluations& results);

// Renames a folder of exports, if there is one, so that a start which did not make it can't overwrite it.
void set_aside(const fs::path& exports);

}  // namespace lockstep
