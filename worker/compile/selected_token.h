#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

// If only one token of a result is read, as a classifier reads the first, this pass makes the token-wise
// layers compute only that token. In a Transformer, those are all the layers after the last attention.
Graph with_selected_token_only(Graph graph, const BoundOperators& bound);

}  // namespace lockstep
