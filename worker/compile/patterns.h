#pragma once

#include "worker/graph/operators.h"

// These passes replace a spelled-out formula by one operator, so backward keeps one tensor instead of several
// and forward reads memory once. They work on any device. `bound` holds the operators of earlier passes.
namespace lockstep {

// Removes dropout that is turned off, and slices that span a whole dimension, whose backward is a copy.
Graph without_identities(Graph graph);

// 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))), as GPT-2 and T5 have it, and the same with
// erf(x / sqrt(2)), become aten::gelu.
Graph with_gelu(Graph graph, const BoundOperators& bound);

// x * rsqrt((x ** 2).mean(-1, keepdim=True) + eps) becomes aten::rms_norm, with the weight that follows it.
Graph with_rms_norm(Graph graph, const BoundOperators& bound);

// x * cos + rotate_half(x) * sin becomes the operator of rotary_operators(), which `bound` must hold.
Graph with_rotary(Graph graph, const BoundOperators& bound);
BoundOperators rotary_operators();

}  // namespace lockstep
