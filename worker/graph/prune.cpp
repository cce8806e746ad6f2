#include "worker/graph/prune.h"

#include <algorithm>
#include <set>
#include <span>

#include "worker/graph/aliases.h"

namespace lockstep {

Graph pruned(Graph graph, const std::function<bool(std::size_t)>& keep) {
  const Aliases aliases(graph);
  std::vector<bool> needed(graph.value_count);
  std::vector<bool> memory_read(graph.value_count);  // indexed by root
  const auto need = [&](Value value) { needed[value.index] = memory_read[aliases.root(value).index] = true; };
  std::ranges::for_each(graph.outputs, need);

  std::vector<Node> nodes;
  for (std::size_t i = graph.nodes.size(); i-- > 0;) {
    Node& node = graph.nodes[i];
    if (std::ranges::none_of(node.outputs, [&](Value value) { return needed[value.index]; }) &&
        std::ranges::none_of(aliases.written_by(i), [&](Value root) { return memory_read[root.index]; }) &&
        !(keep && keep(i)))
      continue;
    std::ranges::for_each(node.inputs(), need);
    nodes.push_back(std::move(node));
  }
  std::ranges::reverse(nodes);
  graph.nodes = std::move(nodes);
  std::erase_if(graph.tensors, [&](const auto& entry) { return !needed[entry.second.index]; });
  return graph;
}

Graph without_dead_nodes(Graph graph, const BoundOperators& bound) {
  const Aliases aliases(graph, bound);
  std::set<int> stored;
  for (const auto& [name, value] : graph.tensors) stored.insert(value.index);
  std::vector<bool> acts;
  for (const Node& node : graph.nodes) {
    const bool stores = std::ranges::any_of(aliases.written_by(acts.size()),
                                            [&](Value root) { return stored.contains(root.index); });
    acts.push_back(stores || node.outputs.empty() || draws(node, operator_of(node, bound)));
  }
  return pruned(std::move(graph), [&](std::size_t node) { return acts[node]; });
}

Graph without_side_effects(Graph graph) {
  const Aliases aliases(graph);
  std::vector<Node> copies;
  const auto protect = [&](Value& given) {
    if (!aliases.is_written(given)) return;
    const Value copy = std::exchange(given, graph.new_value());
    copies.push_back({"aten::clone", {given}, {copy}});
  };
  std::ranges::for_each(graph.inputs, protect);
  for (auto& [name, value] : graph.tensors) protect(value);
  graph.nodes.insert(graph.nodes.begin(), copies.begin(), copies.end());
  return graph;
}

std::vector<bool> computed_from(const Graph& graph, const std::vector<Value>& sources) {
  const Aliases aliases(graph);
  std::vector<bool> follows(graph.value_count);
  // `overwritten` marks the roots that a node which depends on `sources` has written to so far.
  std::vector<bool> overwritten(graph.value_count);
  for (const Value source : sources) follows[source.index] = true;
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    const std::vector<Value> inputs = node.inputs();
    // new_zeros and the like take only the type and device of their first argument.
    const bool is_factory = node.op.starts_with("aten::new_") && !inputs.empty();
    bool reached = false;
    for (const Value input : std::span(inputs).subspan(is_factory ? 1 : 0)) {
      if (overwritten[aliases.root(input).index]) follows[input.index] = true;
      reached = reached || follows[input.index];
    }
    if (!reached) continue;
    for (const Value output : node.outputs) follows[output.index] = true;
    for (const Value root : aliases.written_by(i)) overwritten[root.index] = true;
  }
  return follows;
}

}  // namespace lockstep
