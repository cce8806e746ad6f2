#pragma once

#include <functional>
#include <map>
#include <memory>

#include "worker/graph/graph.h"
#include "worker/tensors.h"

namespace lockstep {

// Operators that need more than their arguments, such as a communicator, and so can't live in the
// dispatcher. Each gets its node and the node's tensor arguments, in order; None is an undefined tensor.
using BoundOperators = std::map<std::string, std::function<Tensors(const Node&, const Tensors&)>>;

// Runs a graph through LibTorch's dispatcher, so that autograd and autocast apply as they do in Python.
class Executor {
 public:
  // Called after each node, with its first output.
  using Observer = std::function<void(const Node&, const at::Tensor&)>;

  // Throws bad input for an operator that LibTorch does not have.
  Executor(Graph graph, const NamedTensors& tensors, const BoundOperators& bound);
  ~Executor();

  Tensors run(const Tensors& inputs, const Observer& observer) const;

 private:
  struct Instruction;

  Graph graph_;
  Tensors initial_values_;
  std::vector<Instruction> instructions_;
};

}  // namespace lockstep
