#pragma once

#include <functional>

#include "worker/graph/operators.h"

namespace lockstep {

// Keeps only the nodes that the outputs need or that `keep` selects by number, and their dependencies. An
// in-place write is a dependency of whatever reads that memory later.
Graph pruned(Graph graph, const std::function<bool(std::size_t node)>& keep = {});

// Removes the nodes that affect no output, no stored tensor, no assertion, and none of the random numbers
// that later nodes draw.
Graph without_dead_nodes(Graph graph, const BoundOperators& bound = {});

// Returns a graph that writes to copies of its inputs and stored tensors instead of the originals.
Graph without_side_effects(Graph graph);

// Returns, for each value, whether it depends on one of `sources` at the time when it is read.
std::vector<bool> computed_from(const Graph& graph, const std::vector<Value>& sources);

}  // namespace lockstep
