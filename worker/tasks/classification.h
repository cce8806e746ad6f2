#pragma once

#include <memory>

#include "worker/tasks/task.h"

namespace lockstep {

std::unique_ptr<Task> make_classification(const Context& context);

}  // namespace lockstep
