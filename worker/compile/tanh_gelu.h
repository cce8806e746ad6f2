#pragma once

#include "worker/graph/graph.h"

namespace lockstep {

// Replaces 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))), as GPT-2 and T5 spell it out, with
// aten::gelu. Backward then needs one tensor of that size in place of five.
Graph with_tanh_gelu(Graph graph);

}  // namespace lockstep
