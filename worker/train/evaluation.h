#pragma once

#include <optional>

#include "worker/control/requests.h"
#include "worker/tasks/task.h"

namespace lockstep {

// Each sample of the evaluation split once, shared between the ranks. Empty if any rank was asked to stop.
// Collective.
std::optional<Evaluation> evaluate(const Context& context, Task& task, const Requests& requests);

// The BatchNorm, if any, that would get one value per channel from a single sample. Changes nothing.
std::optional<std::string> single_value_batch_norm(const Context& context, Task& task);

}  // namespace lockstep
