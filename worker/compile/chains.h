#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

// A Chain's nodes can run as one in the place of the last. Other nodes read only the last one's result.
struct Chain {
  std::vector<int> nodes;            // node numbers, in order
  std::optional<int> normalisation;  // At most one node normalises, and it reads no other node of the chain.
};

// Returns the chains that are worth fusing. No node is in two chains.
std::vector<Chain> find_chains(const Graph& graph, const BoundOperators& bound);

}  // namespace lockstep
