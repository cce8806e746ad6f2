#include "worker/graph/excerpt.h"

#include <algorithm>
#include <set>

namespace lockstep {

Excerpt::Excerpt(const Graph& whole, const std::vector<int>& nodes, const std::vector<Value>& outputs) {
  std::set<int> known;
  for (const int number : nodes) {
    const Node& node = graph.nodes.emplace_back(whole.nodes[number]);
    for (const Value value : node.inputs()) {
      if (known.insert(value.index).second) inputs.push_back(value);
    }
    for (const Value value : node.outputs) known.insert(value.index);
  }

  std::map<int, Value> renumbered;
  const auto renumber = [&](Value& value) {
    const auto [found, is_new] = renumbered.emplace(value.index, Value{graph.value_count});
    if (is_new) graph.new_value();
    value = found->second;
  };
  std::ranges::for_each(graph.inputs = inputs, renumber);
  for (Node& node : graph.nodes) {
    for_each_tensor_argument(node, renumber);
    for (Argument& argument : node.arguments) {
      auto* sizes = std::get_if<std::vector<Size>>(&argument);
      for (std::size_t i = 0; sizes != nullptr && i < sizes->size(); ++i) {
        if (auto* value = std::get_if<Value>(&(*sizes)[i])) renumber(*value);
      }
    }
    std::ranges::for_each(node.outputs, renumber);
  }
  std::ranges::for_each(graph.outputs = outputs, renumber);
}

}  // namespace lockstep
