#pragma once

#include <optional>

#include "worker/data/feeder.h"
#include "worker/train/run.h"

namespace lockstep {

// Evaluates each sample of the split once, shared between the ranks; validation_steps counts batches of
// `global_batch`. Records in `state` the best accuracy and the results of the members that have not diverged.
// Returns nothing if any rank was asked to stop. All ranks call `before_failing` if any can't read a sample.
// Collective.
std::optional<Evaluations> evaluate(const Run& run, std::int64_t global_batch, RunState& state,
                                    const std::function<void()>& before_failing = {});

// Throws now what the user's metrics would raise at the first evaluation. Collective.
void try_user_metrics(const Run& run);

// Returns whether every member has gone early_stopping_patience evaluations without improving.
bool out_of_patience(const TrainerConfig& config, const RunState& state);

std::vector<Picture> draw_pictures(const Task& task);

// Returns kTargetMissed, and logs why, if `accuracy` is below `target`.
ExitCode judge_accuracy(const Communicator& host, double accuracy, double target);

}  // namespace lockstep
