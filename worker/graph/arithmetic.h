#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

// Python's arithmetic on plain numbers, with which a graph computes sizes: "python::mul". Empty for any other
// name.
std::function<void(Stack&)> find_arithmetic(std::string_view name);

}  // namespace lockstep
