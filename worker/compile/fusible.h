#pragma once

#include <functional>

#include "worker/graph/graph.h"
#include "worker/kernels/moments.h"

// The operators that a fused chain can hold, and what each is as a formula.
namespace lockstep {

struct Fusible {
  enum class Kind : std::uint8_t {
    kConversion,  // to the weights' type, which a chain's values have already
    kCheap,       // LibTorch's is as fast, unless there are several
    kCostly,      // worth a chain of its own
    kNormalisation,
  };

  Kind kind;
  bool in_place;
};

// By its operator and its literal arguments.
std::optional<Fusible> as_fusible(const Node& node);

// `term_of` gives the term of the tensor at a position among the node's arguments. For a normalisation, the
// first is the normalised input.
Term formula_of(const Node& node, const std::function<Term(std::size_t position)>& term_of);

// Where a normalisation has its tensors, among its arguments.
struct Normalisation {
  std::vector<std::size_t> parameters;  // the weight and the bias, if it has them
  std::vector<std::size_t> running;     // the mean and the variance, likewise
};
Normalisation normalisation_of(const Node& node);

// For a call of it on `input`, whose `parameters` it reshapes to broadcast. Nothing for a call that LibTorch
// would refuse.
std::optional<Statistics> statistics_for(const Node& node, const at::Tensor& input,
                                         std::span<at::Tensor> parameters, const Tensors& running);

}  // namespace lockstep
