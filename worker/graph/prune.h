#pragma once

#include <functional>

#include "worker/graph/operators.h"

namespace lockstep {

// Only the nodes that the outputs need, or that `keep` picks by number, and what those need. A write in place
// is needed by whatever reads that memory later.
Graph pruned(Graph graph, const std::function<bool(std::size_t node)>& keep = {});

// Without the nodes that change nothing: neither an output, a stored tensor, the random numbers that later
// nodes draw, nor whether it fails an assertion.
Graph without_dead_nodes(Graph graph, const BoundOperators& bound = {});

// It then writes to copies of its inputs and stored tensors.
Graph without_side_effects(Graph graph);

// By value: whether, when it is read, it has been computed from one of `sources`.
std::vector<bool> computed_from(const Graph& graph, const std::vector<Value>& sources);

}  // namespace lockstep
