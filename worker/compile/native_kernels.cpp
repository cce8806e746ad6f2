#include "worker/compile/native_kernels.h"

#include <algorithm>

#include "worker/graph/aliases.h"
#include "worker/graph/uses.h"

namespace lockstep {
namespace {

// Returns whether argument `position` is `value` along both axes, or `absent` if it was left out.
bool is_square(const Node& node, std::size_t position, std::int64_t value, bool absent) {
  if (position >= node.arguments.size() || std::holds_alternative<Deferred>(node.arguments[position]))
    return absent;
  const auto* sides = std::get_if<Shape>(&node.arguments[position]);
  return sides != nullptr &&
         (sides->empty() ? absent : std::ranges::count(*sides, value) == std::ssize(*sides));
}

bool is_plain_pool(const Node& node) {
  const bool* rounds_up = node.arguments.size() > 5 ? std::get_if<bool>(&node.arguments[5]) : nullptr;
  return node.op == "aten::max_pool2d" && is_square(node, 1, 2, false) && is_square(node, 2, 2, true) &&
         is_square(node, 3, 0, true) && is_square(node, 4, 1, true) && (rounds_up == nullptr || !*rounds_up);
}

Graph with_native_convolutions(Graph graph) {
  const Uses uses(graph);
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    Node* last = nodes.empty() ? nullptr : &nodes.back();
    const bool follows = last != nullptr && last->op == kNativeConvolution &&
                         node.inputs() == last->outputs && node.outputs.size() == 1 &&
                         uses.readers(last->outputs[0]).size() == 1 &&
                         node.without_gradient == last->without_gradient;
    const bool relu = node.op == "aten::relu" || node.op == "aten::relu_";
    const std::size_t part = relu ? kReluArgument : kPoolArgument;
    if (follows && (relu || is_plain_pool(node)) && !std::get<bool>(last->arguments[part])) {
      last->arguments[part] = true;
      last->outputs = node.outputs;
      continue;
    }
    if (node.op == "aten::conv2d" && node.outputs.size() == 1) {
      node.op = kNativeConvolution;
      node.arguments.resize(kPoolArgument, Deferred::kSchemaDefault);
      node.arguments.resize(kReluArgument + 1, false);
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  return graph;
}

std::string_view parent_of(const Node& node) {
  return std::string_view(node.module).substr(0, node.module.rfind('.') + 1);
}

// A later layer merges into the first and so runs earlier. Nothing that it reads may be produced or changed
// between the two.
Graph with_native_linears(Graph graph) {
  const Uses uses(graph);
  const Aliases aliases(graph);
  std::map<int, int> first_reader;  // indexed by input value
  for (int number = 0; number < std::ssize(graph.nodes); ++number) {
    Node& node = graph.nodes[number];
    if (node.op != "aten::linear" || node.outputs.size() != 1) continue;
    const std::vector<Value> inputs = node.inputs();
    int& first = first_reader.try_emplace(inputs.at(0).index, number).first->second;
    const auto is_ready = [&](Value input) {
      return uses.producer(input) < first && aliases.last_write(input) < first;
    };
    if (const Node& other = graph.nodes[first];
        parent_of(other) != parent_of(node) || other.without_gradient != node.without_gradient ||
        other.without_autocast != node.without_autocast || !std::ranges::all_of(inputs, is_ready))
      first = number;

    Node& all = graph.nodes[first];
    if (first == number) {
      node.op = kNativeLinears;
      node.arguments = {inputs[0], std::vector<Value>(), std::vector<Value>()};
    } else {
      node.op.clear();
      all.outputs.push_back(node.outputs[0]);
    }
    std::get<std::vector<Value>>(all.arguments[1]).push_back(inputs.at(1));
    std::get<std::vector<Value>>(all.arguments[2]).push_back(inputs.size() > 2 ? inputs[2] : Value());
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.op.empty(); });
  return graph;
}

}  // namespace

// The linear layers are rewritten first, while every node's schema still says what it writes to.
Graph with_native_kernels(Graph graph) {
  return with_native_convolutions(with_native_linears(std::move(graph)));
}

}  // namespace lockstep
