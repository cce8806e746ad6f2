#pragma once

#include <string>

#include "worker/graph/graph.h"

namespace lockstep {

// Returns a line for each tensor and node, such as "%3 = aten::linear(%0, %1, %2)  # fc1".
std::string to_text(const Graph& graph);

}  // namespace lockstep
