#pragma once

#include <optional>

#include "worker/step/task.h"
#include "worker/tasks/context.h"

namespace lockstep {

// What the evaluation of a single sample shows of a task's models.
struct Probe {
  std::optional<std::string> single_value_batch_norm;  // the first that got one value per channel
  std::int64_t bytes_per_sample = 0;                   // of all results
};

// Changes nothing. Collective, but only rank 0 gets the sample.
Probe probe_model(const Context& context, Task& task);

}  // namespace lockstep
