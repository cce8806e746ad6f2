#include "worker/compile/selected_token.h"

#include <algorithm>
#include <set>

#include "worker/compile/fusible.h"
#include "worker/graph/aliases.h"
#include "worker/graph/uses.h"

namespace lockstep {
namespace {

constexpr const char* kSelect = "aten::select.int";

struct Token {
  std::int64_t dimension;  // The dimension is negative, so that it also fits broadcast operands.
  std::int64_t index;

  bool operator==(const Token&) const = default;
};

std::optional<Token> selected_by(const Graph& graph, const Node& node) {
  if (node.op != kSelect) return std::nullopt;
  const std::int64_t rank = std::ssize(shape_in(graph, node.inputs().at(0)));
  const auto dimension = argument_as<std::int64_t>(node, 1);
  const auto index = argument_as<std::int64_t>(node, 2);
  if (rank == 0 || !dimension || !index) return std::nullopt;
  return Token{*dimension < 0 ? *dimension : *dimension - rank, *index};
}

bool has_tokens(const Graph& graph, Value value, Token token) {
  const Shape shape = shape_in(graph, value);
  return std::ssize(shape) >= -token.dimension && shape.end()[token.dimension] != 1;
}

// Returns how many trailing dimensions a node mixes, if it treats the others element by element.
std::optional<std::int64_t> mixed_dimensions(const Graph& graph, const Node& node) {
  if (node.op == "aten::linear") {
    const std::vector<Value> inputs = node.inputs();
    const bool is_layer = shape_in(graph, inputs.at(1)).size() == 2 &&
                          (inputs.size() == 2 || shape_in(graph, inputs[2]).size() == 1);
    return is_layer ? std::optional(1) : std::nullopt;
  }
  const std::optional<Fusible> fusible = as_fusible(node);
  if (!fusible) return std::nullopt;
  if (fusible->kind != Fusible::Kind::kNormalisation) return 0;
  const auto features = argument_as<Shape>(node, 1);  // BatchNorm and GroupNorm have no such shape.
  return features ? std::optional(std::ssize(*features)) : std::nullopt;
}

// Returns all operands of an element-wise node, and only the first of others, whose rest are parameters.
std::vector<Value> token_operands(const Graph& graph, const Node& node) {
  std::vector<Value> operands = node.inputs();
  if (mixed_dimensions(graph, node) != 0) operands.resize(1);
  return operands;
}

bool is_parameter_of(const Graph& graph, const Node& node, Value value) {
  return std::ranges::count(node.inputs(), value) > std::ranges::count(token_operands(graph, node), value);
}

// Returns, for each node, the only token that it has to compute, or that it reads if it is a select.
std::vector<std::optional<Token>> needed_tokens(const Graph& graph, const Aliases& aliases) {
  const Uses uses(graph);
  const auto is_plain = [&](Value value) {
    return graph.types.contains(value.index) && !aliases.is_written(value);
  };
  // The extra entry is for the reader that stands for the graph's outputs.
  std::vector<std::optional<Token>> tokens(graph.nodes.size() + 1);
  for (std::size_t number = graph.nodes.size(); number-- > 0;) {
    const Node& node = graph.nodes[number];
    tokens[number] = selected_by(graph, node);
    const std::optional<std::int64_t> mixed = mixed_dimensions(graph, node);
    if (!mixed || node.outputs.size() != 1 || uses.readers(node.outputs[0]).empty()) continue;

    const Value result = node.outputs[0];
    const std::optional<Token> token = tokens[uses.readers(result)[0]];
    const auto reads_only_that = [&](int reader) {
      return tokens[reader] == token && !is_parameter_of(graph, graph.nodes[reader], result);
    };
    if (token && -token->dimension > *mixed && has_tokens(graph, result, *token) && is_plain(result) &&
        std::ranges::all_of(token_operands(graph, node), is_plain) &&
        std::ranges::all_of(uses.readers(result), reads_only_that))
      tokens[number] = token;
  }
  return tokens;
}

}  // namespace

Graph with_selected_token_only(Graph graph, const BoundOperators& bound) {
  const std::vector<std::optional<Token>> tokens = needed_tokens(graph, Aliases(graph, bound));
  bool saves_a_product = false;
  for (std::size_t number = 0; number < graph.nodes.size(); ++number)
    saves_a_product = saves_a_product || (tokens[number] && graph.nodes[number].op == "aten::linear");
  if (!saves_a_product) return graph;

  // A value keeps its rank, with one token. An operand that has all tokens is sliced for each reader.
  const auto set_narrowed_type = [&](Value value, TensorType type, Token token) {
    type.shape.end()[token.dimension] = 1;
    graph.types[value.index] = std::move(type);
  };
  std::set<int> narrowed;
  for (std::size_t number = 0; Node& node : std::exchange(graph.nodes, {})) {
    const std::optional<Token> token = tokens[number++];
    if (token && node.op == kSelect) {
      if (narrowed.contains(node.inputs()[0].index)) node.arguments[2] = std::int64_t{0};
    } else if (token) {
      std::int64_t left = std::ssize(token_operands(graph, node));  // Token operands come first.
      for_each_tensor_argument(node, [&](Value& operand) {
        if (left-- <= 0 || !has_tokens(graph, operand, *token)) return;
        const Value all = std::exchange(operand, graph.new_value());
        graph.nodes.push_back(
            {"aten::narrow", {all, token->dimension, token->index, std::int64_t{1}}, {operand}, node.module});
        set_narrowed_type(operand, graph.types.at(all.index), *token);
      });
      narrowed.insert(node.outputs[0].index);
      set_narrowed_type(node.outputs[0], graph.types.at(node.outputs[0].index), *token);
    }
    graph.nodes.push_back(std::move(node));
  }
  return graph;
}

}  // namespace lockstep
