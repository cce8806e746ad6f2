#include "worker/graph/uses.h"

namespace lockstep {

Uses::Uses(const Graph& graph) : producers_(graph.value_count, -1), readers_(graph.value_count) {
  int number = 0;
  for (const Node& node : graph.nodes) {
    for (const Value input : node.inputs()) readers_[input.index].push_back(number);
    for (const Value output : node.outputs) producers_[output.index] = number;
    ++number;
  }
  for (const Value output : graph.outputs) readers_[output.index].push_back(number);
}

Shape shape_in(const Graph& graph, Value value) {
  const auto type = graph.types.find(value.index);
  return type != graph.types.end() ? type->second.shape : Shape();
}

std::optional<double> number_argument(const Node& node, std::size_t position) {
  if (const auto whole = argument_as<std::int64_t>(node, position)) return static_cast<double>(*whole);
  return argument_as<double>(node, position);
}

bool is_left_out(const Node& node, std::size_t position) {
  return position >= node.arguments.size() || argument_as<std::monostate>(node, position) ||
         argument_as<Deferred>(node, position) == Deferred::kSchemaDefault;
}

}  // namespace lockstep
