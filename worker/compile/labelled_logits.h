#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

constexpr const char* kLinearCrossEntropy = "lockstep::linear_cross_entropy";

// Joins a sequence's last linear layer with the summed cross-entropies and the add_hits() that alone read it,
// so that the logits exist only a chunk at a time. A CPU computes none at all for padding, prompts or
// unmasked tokens.
Graph with_labelled_logits(Graph graph);
BoundOperators labelled_logits();

// For a graph whose first output is logits [batch, length, ids]: one that takes labels [batch, length] as its
// last input, and gives their summed cross-entropy, and then how many it predicts if it `counts_hits`.
// Nothing unless with_labelled_logits() would join that.
std::optional<Graph> with_token_loss(Graph graph, std::int64_t ids, bool counts_hits);

}  // namespace lockstep
