#pragma once

#include "worker/train/run.h"

// Exports that are missing or damaged are rebuilt from the checkpoints. Both functions are collective, and
// may leave any checkpoint's state loaded.
namespace lockstep {

// Repairs the export of a run that has finished at `state`, and so will write no more.
void repair_latest_export(Run& run, const RunState& state);

// If no checkpoint has the best weights any more, this throws bad input under early stopping, where they are
// the result. Otherwise the next evaluation takes their place.
void repair_best_export(Run& run, const RunState& state);

}  // namespace lockstep
