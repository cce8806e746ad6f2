#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

// Joins a sequence's last linear layer with the summed cross-entropy that alone reads it, so that no logits
// are computed for padding, prompts or unmasked tokens. How many remain depends on the data, so it suits CPUs
// only.
Graph with_labelled_logits(Graph graph);
BoundOperators labelled_logits();

}  // namespace lockstep
