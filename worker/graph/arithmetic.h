#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

// Returns the Python arithmetic, such as "python::mul", with which a graph computes sizes. The result is
// empty for any other name.
std::function<void(Stack&)> find_arithmetic(std::string_view name);

}  // namespace lockstep
