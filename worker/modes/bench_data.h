#pragma once

#include "loader/sample_order.h"
#include "worker/rank/requests.h"
#include "worker/tasks/context.h"

namespace lockstep {

// Loads the run's batches without training on them, and logs each epoch's rate. Collective.
ExitCode time_batches(const Context& context, const Dataset& dataset, const SampleOrder& order,
                      const Requests& requests);

}  // namespace lockstep
