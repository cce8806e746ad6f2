#pragma once

#include <memory>

#include "worker/step/task.h"
#include "worker/tasks/context.h"

namespace lockstep {

// With an imported model that returns its own loss, these two train on that loss and report their own
// metrics.
std::unique_ptr<Task> make_classification(const Context& context);
std::unique_ptr<Task> make_regression(const Context& context);

std::unique_ptr<Task> make_custom(const Context& context);

}  // namespace lockstep
