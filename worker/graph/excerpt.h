#pragma once

#include "worker/graph/graph.h"

namespace lockstep {

// An Excerpt is a subgraph made of some of a graph's nodes. Its inputs are numbered first and its other
// values in order of appearance, so repeated blocks give equal graphs.
struct Excerpt {
  Excerpt(const Graph& whole, const std::vector<int>& nodes, const std::vector<Value>& outputs);

  Graph graph;
  std::vector<Value> inputs;  // The inputs keep the numbers that they have in the whole graph.
};

}  // namespace lockstep
