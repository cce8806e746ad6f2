#pragma once

#include "base/error.h"
#include "worker/tasks/context.h"

namespace lockstep {

// Checks each host for what a long run needs, measures the all-reduce, and prints a table. Collective.
ExitCode examine_hosts(const Context& context, const std::string& resources);

}  // namespace lockstep
