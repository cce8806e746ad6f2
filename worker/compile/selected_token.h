#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

// The pass: where only one token of a result is read, as a classifier reads the first, the layers that treat
// each token by itself compute only that one. In a Transformer, those are all after the last attention.
Graph with_selected_token_only(Graph graph, const BoundOperators& bound);

}  // namespace lockstep
