#pragma once

#include "worker/graph/graph.h"

namespace lockstep {

// Uses gives the indices of the node that produces each value of a graph, and of the nodes that read it.
class Uses {
 public:
  explicit Uses(const Graph& graph);

  // Returns -1 for the graph's inputs and tensors.
  int producer(Value value) const { return producers_[value.index]; }
  // Returns the readers in order, once per mention. A graph output has the extra reader `nodes.size()`.
  const std::vector<int>& readers(Value value) const { return readers_[value.index]; }

 private:
  std::vector<int> producers_;
  std::vector<std::vector<int>> readers_;
};

// Returns the value's exported shape, which is empty if the exporter gave none.
Shape shape_in(const Graph& graph, Value value);

// Returns argument number `position`, if it is a T.
template <typename T>
std::optional<T> argument_as(const Node& node, std::size_t position) {
  const T* given = position < node.arguments.size() ? std::get_if<T>(&node.arguments[position]) : nullptr;
  return given != nullptr ? std::optional(*given) : std::nullopt;
}

// Returns argument number `position`, if it is an integer or a double.
std::optional<double> number_argument(const Node& node, std::size_t position);
// Returns whether the argument takes the schema's default or is None.
bool is_left_out(const Node& node, std::size_t position);

}  // namespace lockstep
