#pragma once

#include "worker/train/run.h"

namespace lockstep {

// With auto_batch_size, gives the run the fewest micro-batches that fit into every rank's memory, in training
// and in evaluation. It tries them on the loaded weights, which stay as they are. Collective.
void fit_micro_batch(Run& run, const std::optional<Manifest>& stored);

}  // namespace lockstep
