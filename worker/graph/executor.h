#pragma once

#include "worker/core/tensors.h"
#include "worker/graph/recompute.h"

namespace lockstep {

// An Executor runs a graph through LibTorch's dispatcher, so autograd and autocast apply as in Python.
class Executor {
 public:
  // An Interpreter replaces the node's arguments on the stack with its results, as `op.call(stack)` does.
  using Interpreter = std::function<void(const Node&, const Operator& op, Stack& stack)>;

  // `weights` gives the run's type and device. Throws bad input for an operator that LibTorch does not have.
  Executor(std::shared_ptr<const Graph> graph, const BoundOperators& bound, at::TensorOptions weights,
           std::vector<Segment> recomputed = {});
  Executor(Executor&&) noexcept;
  ~Executor();

  const Graph& graph() const { return *graph_; }
  // `parameters` has a tensor for each of the graph's `tensors`, in their order. Backward calls a copy of
  // `interpreter` for recomputed segments, so it must own its state, and the executor must outlive backward.
  Tensors run(const Tensors& parameters, const Tensors& inputs, const Interpreter& interpreter) const;
  // Runs a graph that has no parameters or buffers. The inputs may be numbers as well as tensors.
  Tensors call(const Stack& inputs) const;

 private:
  struct Instruction;

  Tensors outputs_in(const Stack& values) const;
  void run_nodes(std::size_t begin, std::size_t end, Stack& values, const Interpreter& interpreter,
                 const std::vector<Shape>& batch) const;

  std::shared_ptr<const Graph> graph_;
  std::vector<Instruction> instructions_;
  std::vector<Segment> recomputed_;  // in execution order
  at::Device device_;
};

}  // namespace lockstep
