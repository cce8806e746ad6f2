#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

// The pass: scaled_dot_product_attention becomes the operator below. It reads keys and values from before
// their heads are repeated, and Q, K and V from before they are unbound, which saves the copies in both
// directions.
Graph with_native_attention(Graph graph, const BoundOperators& bound);

BoundOperators native_attention();

}  // namespace lockstep
