#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

// Nodes that can run as one, in the place of the last, whose result is the only one that others read.
struct Chain {
  std::vector<int> nodes;            // by number, in order
  std::optional<int> normalisation;  // at most one of them, which reads nothing of the others
};

// The chains that are worth fusing. No node is in two.
std::vector<Chain> find_chains(const Graph& graph, const BoundOperators& bound);

}  // namespace lockstep
