#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

constexpr const char* kLinearCrossEntropy = "lockstep::linear_cross_entropy";

// Fuses a sequence model's last linear layer with the summed cross-entropies and add_hits() nodes that are
// its only readers, so that the logits exist only a chunk at a time. On a CPU, no logits are computed for
// padding, prompts or unmasked tokens.
Graph with_labelled_logits(Graph graph);
BoundOperators labelled_logits();

// Extends a graph whose first output is logits [batch, length, ids]. The result takes labels [batch, length]
// as its last input, and outputs their summed cross-entropy and, with `counts_hits`, the number of correct
// predictions. Returns nothing unless with_labelled_logits() would fuse that loss.
std::optional<Graph> with_token_loss(Graph graph, std::int64_t ids, bool counts_hits);

}  // namespace lockstep
