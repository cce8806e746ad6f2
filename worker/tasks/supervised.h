#pragma once

#include <memory>

#include "worker/step/task.h"
#include "worker/tasks/context.h"

namespace lockstep {

// If a model returns its own loss, classification and regression train on it and report their usual metrics.
std::unique_ptr<Task> make_classification(const Context& context);
std::unique_ptr<Task> make_regression(const Context& context);

std::unique_ptr<Task> make_custom(const Context& context);

}  // namespace lockstep
