#pragma once

#include "worker/graph/graph.h"

namespace lockstep {

// Which node makes each value of a graph, and which read it. Nodes are numbered in their order.
class Uses {
 public:
  explicit Uses(const Graph& graph);

  // -1 for the graph's inputs and tensors.
  int producer(Value value) const { return producers_[value.index]; }
  // In order, and once for each mention. The graph's outputs are read by the number after the last node's.
  const std::vector<int>& readers(Value value) const { return readers_[value.index]; }

 private:
  std::vector<int> producers_;
  std::vector<std::vector<int>> readers_;
};

// Empty if the exporter gave none.
Shape shape_in(const Graph& graph, Value value);

// Argument number `position`, if that is a T.
template <typename T>
std::optional<T> argument_as(const Node& node, std::size_t position) {
  const T* given = position < node.arguments.size() ? std::get_if<T>(&node.arguments[position]) : nullptr;
  return given != nullptr ? std::optional(*given) : std::nullopt;
}

// The same for a number of either kind.
std::optional<double> number_argument(const Node& node, std::size_t position);
// Whether it takes the schema's default, or is None.
bool is_left_out(const Node& node, std::size_t position);

}  // namespace lockstep
