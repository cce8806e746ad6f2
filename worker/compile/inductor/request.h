#pragma once

#include <nlohmann/json.hpp>

#include "worker/core/tensors.h"
#include "worker/graph/operators.h"

// What python/lockstep/_inductor is asked to compile.
namespace lockstep::inductor {

// Without its modules' names, so that repeated blocks are equal.
nlohmann::json to_json(const Graph& block, at::ScalarType weight_type);

// Which of a block's arguments the same code must take in any size.
struct Variation {
  bool varies = false;
  Shape exported;  // -1 in the dimensions that do; if empty, all do
};

// A call's arguments, split into what code is compiled for and what it is given.
struct CallForm {
  CallForm(const Stack& stack, const std::vector<Variation>& variations, at::Device device);

  nlohmann::json arguments = nlohmann::json::array();  // a size that varies is -1
  Shape sizes;                                         // that those stand for
  Tensors tensors;                     // a size n that varies comes as an empty tensor of [n, 0]
  std::vector<std::size_t> positions;  // of those, among the arguments
};

// A tensor's dimensions, from the outermost in memory to the innermost.
Shape dimension_order(const at::Tensor& tensor);
// Dense, with exactly the strides of that order: generated code takes them for granted.
at::Tensor in_order(const at::Tensor& tensor, const Shape& order);

}  // namespace lockstep::inductor
