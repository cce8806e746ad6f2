#include "worker/compile/spelled_attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "worker/compile/matcher.h"

namespace lockstep {
namespace {

// An Unwinding walks from the attention weights back to the scores, through results that have one reader.
class Unwinding {
 public:
  Unwinding(const Matcher& matcher, Value weights) : matcher_(matcher), value_(weights) {}

  // Steps to the first operand of the node that makes the value, if that is an `op`.
  const Node* take(std::string_view op, std::size_t most_arguments = 2) {
    const Value operand = matcher_.operand(value_, op, 0, most_arguments);
    const Node* node = matcher_.call(value_, op, most_arguments);
    if (operand == Matcher::kNone || matcher_.uses().readers(value_).size() != 1) return nullptr;
    value_ = operand;
    return taken_.emplace_back(node);
  }

  void take_idle_conversion() {
    if (matcher_.before_conversion(value_) != value_) take("aten::to.dtype");
  }

  const std::vector<const Node*>& taken() const { return taken_; }

 private:
  const Matcher& matcher_;
  Value value_;
  std::vector<const Node*> taken_;
};

struct SpelledAttention {
  Value query, key, value;
  Value mask = Matcher::kNone;
  bool mask_hides = false;  // The mask hides scores as in masked_fill if set, and is added otherwise.
  double dropout = 0;
  double scale = 1;
  std::vector<const Node*> absorbed;
};

// Returns the k of a 4-dimensional k.transpose(-2, -1), or kNone.
Value before_transposing(const Matcher& m, Value transposed) {
  if (m.call(transposed, "aten::mT") != nullptr) return m.operand(transposed, "aten::mT", 0);
  if (const Node* permute = m.call(transposed, "aten::permute"))
    return argument_as<Shape>(*permute, 1) == Shape{0, 1, 3, 2} ? m.operand(transposed, permute->op, 0)
                                                                : Matcher::kNone;
  const Node* node = m.call(transposed, "aten::transpose.int", 3);
  if (node == nullptr) return Matcher::kNone;
  const auto axis = [&](std::size_t position) {
    return (argument_as<std::int64_t>(*node, position).value_or(0) + 4) % 4;
  };
  return std::set{axis(1), axis(2)} == std::set<std::int64_t>{2, 3} ? m.operand(transposed, node->op, 0, 3)
                                                                    : Matcher::kNone;
}

// Only the mask may be broadcast.
bool has_plain_shapes(const Matcher& m, const SpelledAttention& found, Value weights) {
  const Shape scores = m.shape_of(weights);
  const auto has_heads = [&](Value operand) {
    const Shape shape = m.shape_of(operand);
    return shape.size() == 4 && shape[0] == scores[0] && shape[1] == scores[1];
  };
  return scores.size() == 4 &&
         std::ranges::all_of(std::array{found.query, found.key, found.value}, has_heads) &&
         m.shape_of(found.query)[2] == scores[2] && m.shape_of(found.key)[2] == scores[3] &&
         (found.mask == Matcher::kNone || m.shape_of(found.mask).size() >= 2);
}

std::optional<SpelledAttention> match_attention(const Matcher& m, Value result) {
  constexpr const char* kProduct = "aten::matmul";
  const Value weights = m.operand(result, kProduct, 0);
  SpelledAttention found{.value = m.operand(result, kProduct, 1)};
  Unwinding back(m, weights);
  if (const Node* dropout = back.take("aten::dropout", 3)) {
    const std::optional<double> probability = number_argument(*dropout, 1);
    if (!probability || argument_as<bool>(*dropout, 2) != true) return std::nullopt;
    found.dropout = *probability;
  }
  back.take_idle_conversion();
  const Node* softmax = back.take("aten::softmax.int", 3);
  if (softmax == nullptr || (argument_as<std::int64_t>(*softmax, 1).value_or(0) + 4) % 4 != 3)
    return std::nullopt;

  if (const Node* fill = back.take("aten::masked_fill.Scalar", 3)) {
    found.mask = m.operand(fill->outputs[0], fill->op, 1, 3);
    found.mask_hides = true;
    if (found.mask == Matcher::kNone || number_argument(*fill, 2) != -std::numeric_limits<double>::infinity())
      return std::nullopt;
  } else if (const Node* sum = back.take("aten::add.Tensor")) {
    found.mask = m.operand(sum->outputs[0], sum->op, 1);
    if (!m.have_one_type(found.mask, weights)) return std::nullopt;
  }
  if (const Node* product = back.take("aten::mul.Tensor")) {
    found.scale = number_argument(*product, 1).value_or(0);
  } else if (const Node* quotient = back.take("aten::div.Tensor")) {
    found.scale = 1 / number_argument(*quotient, 1).value_or(0);
  }
  // A scale that is a tensor was read as 0 above, so this rejects it too.
  if (found.scale <= 0 || !std::isfinite(found.scale)) return std::nullopt;

  const Node* scores = back.take(kProduct);
  if (scores == nullptr) return std::nullopt;
  found.query = scores->inputs()[0];
  found.key = before_transposing(m, m.operand(scores->outputs[0], kProduct, 1));
  found.absorbed = back.taken();
  const bool fits = has_plain_shapes(m, found, weights) && m.have_one_type(found.query, softmax->outputs[0]);
  return fits ? std::optional(found) : std::nullopt;
}

}  // namespace

Graph with_spelled_attention(Graph graph, const BoundOperators& bound) {
  const Matcher matcher(graph, bound);
  std::set<int> gone;  // results of the absorbed nodes
  std::vector<Node> nodes;
  for (const Node& given : graph.nodes) {
    Node node = given;
    auto found = node.outputs.size() == 1 ? match_attention(matcher, node.outputs[0]) : std::nullopt;
    // One attention's last product may be the first of another.
    if (found && !gone.contains(found->query.index)) {
      if (found->mask_hides) {
        const Value hidden = std::exchange(found->mask, graph.new_value());
        nodes.push_back({"aten::logical_not", {hidden}, {found->mask}, node.module});
      }
      node.op = "aten::scaled_dot_product_attention";
      node.arguments = {
          found->query,   found->key, found->value, found->mask != Matcher::kNone ? found->mask : Argument(),
          found->dropout, false,      found->scale};
      for (const Node* absorbed : found->absorbed) gone.insert(absorbed->outputs[0].index);
    }
    nodes.push_back(std::move(node));
  }
  std::erase_if(
      nodes, [&](const Node& node) { return !node.outputs.empty() && gone.contains(node.outputs[0].index); });
  graph.nodes = std::move(nodes);
  return graph;
}

}  // namespace lockstep
