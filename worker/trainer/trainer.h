#pragma once

#include <string>
#include <vector>

#include "worker/tasks/registry.h"

namespace lockstep {

Registry built_ins();

// The whole of `trainer`, for a program that adds models or tasks of its own. Returns the exit code. It
// starts and ends MPI, so a process calls it once.
int run_trainer(const std::vector<std::string>& arguments, const Registry& registry);

}  // namespace lockstep
