#pragma once

#include <optional>

#include "proto/manifest.h"
#include "worker/rank/requests.h"
#include "worker/step/task.h"

namespace lockstep {

// Each sample of the evaluation split once, shared between the ranks. Notes in `state` the results of the
// members that have not diverged, and the best accuracy. Empty if any rank was asked to stop. Collective.
std::optional<Evaluations> evaluate(const Context& context, Task& task, const Requests& requests,
                                    RunState& state);

// Whether every member has gone early_stopping_patience evaluations without improving.
bool out_of_patience(const TrainerConfig& config, const RunState& state);

std::vector<Picture> draw_pictures(const Task& task);

// What one training sample shows of a model. Changes nothing. Collective, but only rank 0 gets the sample.
Probe probe_model(const Context& context, Task& task);

}  // namespace lockstep
