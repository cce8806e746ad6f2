#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

// softmax(q @ k.transpose(-2, -1) * scale + bias) @ v becomes aten::scaled_dot_product_attention. It may have
// masked_fill(mask, -inf) in place of the bias, and dropout after the softmax. A query that sees no key then
// gives zeros, and not NaN.
Graph with_spelled_attention(Graph graph, const BoundOperators& bound);

}  // namespace lockstep
