#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

// Replaces scaled_dot_product_attention by the operator of native_attention(). That operator reads keys and
// values before their heads are repeated, and Q, K and V before unbind, which saves copies in both passes.
Graph with_native_attention(Graph graph, const BoundOperators& bound);

BoundOperators native_attention();

}  // namespace lockstep
