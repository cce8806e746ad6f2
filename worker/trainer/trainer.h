#pragma once

#include <string>
#include <vector>

#include "worker/tasks/registry.h"

namespace lockstep {

Registry built_ins();

// Runs the whole `trainer`, for a program that adds its own models or tasks, and returns the exit code. It
// starts and ends MPI, so a process calls it once.
int run_trainer(const std::vector<std::string>& arguments, const Registry& registry);

}  // namespace lockstep
