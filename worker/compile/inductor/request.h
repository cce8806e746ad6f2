#pragma once

#include <nlohmann/json.hpp>

#include "worker/core/tensors.h"
#include "worker/graph/operators.h"

// This file builds the requests that python/lockstep/_inductor compiles.
namespace lockstep::inductor {

// The JSON omits module names, so that repeated blocks are equal.
nlohmann::json to_json(const Graph& block, at::ScalarType weight_type);

// A Variation says whether one compilation must accept a block's argument in any size.
struct Variation {
  bool varies = false;
  Shape exported;  // Varying dimensions are -1. If the shape is empty, all dimensions vary.
};

// A CallForm splits a call's arguments into what the code is specialised on and what it gets at run time.
struct CallForm {
  CallForm(const Stack& stack, const std::vector<Variation>& variations, at::Device device);

  nlohmann::json arguments = nlohmann::json::array();  // A size that varies is -1.
  Shape sizes;                                         // actual values of the varying sizes
  Tensors tensors;                     // A varying size n is passed as an empty tensor of shape [n, 0].
  std::vector<std::size_t> positions;  // position of each tensor among the arguments
};

// Returns a tensor's dimensions, from the outermost in memory to the innermost.
Shape dimension_order(const at::Tensor& tensor);
// Returns a dense tensor with exactly the strides of `order`, which generated code takes for granted.
at::Tensor in_order(const at::Tensor& tensor, const Shape& order);

}  // namespace lockstep::inductor
