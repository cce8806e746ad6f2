#pragma once

#include <functional>

#include "worker/graph/graph.h"
#include "worker/kernels/moments.h"

// This file lists the operators that a fused chain can hold, and gives the formula of each.
namespace lockstep {

struct Fusible {
  enum class Kind : std::uint8_t {
    kConversion,  // The node converts to the weights' type, which a chain's values already have.
    kCheap,       // LibTorch is as fast, unless the chain has several such nodes.
    kCostly,      // The node is worth fusing even by itself.
    kNormalisation,
  };

  Kind kind;
  bool in_place;
};

// Classifies the node by its operator and its literal arguments.
std::optional<Fusible> as_fusible(const Node& node);

// `term_of` gives the term of the tensor at a position among the node's arguments. For a normalisation, the
// first is the normalised input.
Term formula_of(const Node& node, const std::function<Term(std::size_t position)>& term_of);

// A Normalisation gives the positions of a normalisation's tensors among its arguments.
struct Normalisation {
  std::vector<std::size_t> parameters;  // positions of the weight and the bias, if present
  std::vector<std::size_t> running;     // positions of the running mean and variance, if present
};
Normalisation normalisation_of(const Node& node);

// Returns the statistics for calling the normalisation `node` on `input`, and reshapes `parameters` to
// broadcast. Returns nothing for a call that LibTorch would refuse.
std::optional<Statistics> statistics_for(const Node& node, const at::Tensor& input,
                                         std::span<at::Tensor> parameters, const Tensors& running);

}  // namespace lockstep
