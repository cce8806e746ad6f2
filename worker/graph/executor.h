#pragma once

#include "worker/core/tensors.h"
#include "worker/graph/operators.h"

namespace lockstep {

// Runs a graph through LibTorch's dispatcher, so that autograd and autocast apply as they do in Python.
class Executor {
 public:
  // Replaces the node's arguments on the stack with its results, in the simplest case by `op.call(stack)`.
  using Interpreter = std::function<void(const Node&, const Operator& op, Stack& stack)>;

  // `weights` gives the run's type and device. Throws bad input for an operator that LibTorch does not have.
  Executor(std::shared_ptr<const Graph> graph, const BoundOperators& bound, at::TensorOptions weights);
  Executor(Executor&&) noexcept;
  ~Executor();

  const Graph& graph() const { return *graph_; }
  // `parameters` has a tensor for each of the graph's `tensors`, in their order.
  Tensors run(const Tensors& parameters, const Tensors& inputs, const Interpreter& interpreter) const;

 private:
  struct Instruction;

  std::shared_ptr<const Graph> graph_;
  std::vector<Instruction> instructions_;
};

}  // namespace lockstep
