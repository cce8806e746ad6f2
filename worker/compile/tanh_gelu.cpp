#include "worker/compile/tanh_gelu.h"

#include <cmath>
#include <numbers>

#include "worker/graph/aliases.h"
#include "worker/graph/prune.h"

namespace lockstep {
namespace {

constexpr const char* kAdd = "aten::add.Tensor";
constexpr const char* kMultiply = "aten::mul.Tensor";

bool is_number(const Argument& argument, double wanted) {
  if (const auto* whole = std::get_if<std::int64_t>(&argument)) return static_cast<double>(*whole) == wanted;
  const auto* real = std::get_if<double>(&argument);
  return real != nullptr && std::abs(*real - wanted) < 1e-15;
}

// Walks from results to their operands. Each step passes on the kNone of one that did not match.
class Matcher {
 public:
  static constexpr int kNone = -1;

  explicit Matcher(const Graph& graph) : aliases_(graph) {
    for (const Node& node : graph.nodes) {
      if (node.outputs.size() == 1 && !node.without_gradient) producers_[node.outputs[0].index] = &node;
    }
  }

  // The x of which `result` is the GELU.
  int input_of(int result) const {
    const int x = beside(operand(result, kMultiply, 0), kMultiply, 0.5);
    const int gate = beside(operand(result, kMultiply, 1), kAdd, 1);
    const int sum = beside(operand(gate, "aten::tanh", 0), kMultiply, std::sqrt(2 / std::numbers::pi));
    const int cube = beside(operand(sum, kAdd, 1), kMultiply, 0.044715);
    return operand(sum, kAdd, 0) == x && beside(cube, "aten::pow.Tensor_Scalar", 3) == x ? x : kNone;
  }

 private:
  // Of a call without further arguments, such as add's alpha, if nothing writes to it.
  int operand(int result, std::string_view op, std::size_t position) const {
    const auto node = producers_.find(result);
    if (node == producers_.end() || node->second->op != op || node->second->arguments.size() > 2)
      return kNone;
    const auto* value = std::get_if<Value>(&node->second->arguments.at(position));
    return value != nullptr && aliases_.last_write(*value) < 0 ? value->index : kNone;
  }

  // The first operand, if the second is `number`.
  int beside(int result, std::string_view op, double number) const {
    const int first = operand(result, op, 0);
    return first != kNone && is_number(producers_.at(result)->arguments.at(1), number) ? first : kNone;
  }

  Aliases aliases_;
  std::map<int, const Node*> producers_;
};

}  // namespace

Graph with_tanh_gelu(Graph graph) {
  const Matcher matcher(graph);
  bool changed = false;
  for (Node& node : graph.nodes) {
    const int input = node.op == kMultiply ? matcher.input_of(node.outputs.at(0).index) : Matcher::kNone;
    if (input == Matcher::kNone) continue;
    node.op = "aten::gelu";
    node.arguments = {Value{input}, std::string("tanh")};
    changed = true;
  }
  return changed ? without_dead_nodes(std::move(graph)) : graph;
}

}  // namespace lockstep
