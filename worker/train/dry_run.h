#pragma once

#include <optional>

#include "worker/train/run.h"

// A dry run takes a batch through a task to see what that needs, and changes nothing, even if it throws. A
// rank may run out of memory at any point of it, so the rank runs alone, on a communicator of one rank.
namespace lockstep {

// Returns the largest of a few samples on this rank, or nothing if some rank has none. Collective.
std::optional<Batch> largest_sample(const Run& run, Split split);

// Runs forward and backward on one micro-batch.
void dry_run_training(const Run& run, const Batch& batch);
// Evaluates one batch, or predicts from it in a mode that predicts.
void dry_run_evaluation(const Run& run, const Batch& batch, Split split);

// Evaluates the first training sample. Collective, but only rank 0 gets the sample, and so the profile.
ForwardProfile profile_one_sample(const Run& run);

}  // namespace lockstep
