#pragma once

#include "worker/graph/graph.h"

namespace lockstep {

// Some of a graph's nodes, as a graph of their own. Its inputs come first among its values, and the rest are
// numbered in their order, so repeated blocks give equal graphs.
struct Excerpt {
  Excerpt(const Graph& whole, const std::vector<int>& nodes, const std::vector<Value>& outputs);

  Graph graph;
  std::vector<Value> inputs;  // in the whole graph
};

}  // namespace lockstep
