#include "worker/compile/patterns.h"

#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <numbers>
#include <numeric>

#include "base/names.h"
#include "worker/compile/matcher.h"
#include "worker/graph/prune.h"
#include "worker/kernels/rotary.h"

namespace lockstep {
namespace {

constexpr const char* kAdd = "aten::add.Tensor";
constexpr const char* kMultiply = "aten::mul.Tensor";
constexpr const char* kPower = "aten::pow.Tensor_Scalar";
constexpr const char* kRmsNorm = "aten::rms_norm";
constexpr const char* kRotary = "lockstep::rotary";
constexpr Value kNone = Matcher::kNone;

struct Replacement {
  std::string op;
  std::vector<Argument> arguments;
};

// Calls `match` with each node's result, and rewrites the nodes that match.
Graph rewritten(Graph graph, const BoundOperators& bound,
                std::optional<Replacement> (*match)(const Matcher&, Value result)) {
  const Matcher matcher(graph, bound);
  bool changed = false;
  for (Node& node : graph.nodes) {
    const auto found = node.outputs.size() == 1 ? match(matcher, node.outputs[0]) : std::nullopt;
    if (!found) continue;
    node.op = found->op;
    node.arguments = found->arguments;
    changed = true;
  }
  return changed ? without_dead_nodes(std::move(graph), bound) : graph;
}

// Tries the operands of a commutative `op` in both orders.
std::optional<Replacement> in_either_order(const Matcher& matcher, Value result, const char* op,
                                           const auto& match) {
  const Value a = matcher.operand(result, op, 0);
  const Value b = matcher.operand(result, op, 1);
  if (a == kNone || b == kNone) return std::nullopt;
  const std::optional<Replacement> found = match(a, b);
  return found ? found : match(b, a);
}

std::optional<Replacement> match_gelu(const Matcher& m, Value result) {
  return in_either_order(m, result, kMultiply, [&](Value half, Value gate) -> std::optional<Replacement> {
    const Value x = m.beside(half, kMultiply, 0.5);
    const Value curve = m.beside(gate, kAdd, 1);
    if (x == kNone) return std::nullopt;
    if (m.beside(m.operand(curve, "aten::erf", 0), "aten::div.Tensor", std::numbers::sqrt2) == x)
      return Replacement{"aten::gelu", {x}};
    const Value sum = m.beside(m.operand(curve, "aten::tanh", 0), kMultiply, std::sqrt(2 / std::numbers::pi));
    const Value cube = m.beside(m.operand(sum, kAdd, 1), kMultiply, 0.044715);
    if (m.operand(sum, kAdd, 0) != x || m.beside(cube, kPower, 3) != x) return std::nullopt;
    return Replacement{"aten::gelu", {x, std::string("tanh")}};
  });
}

std::optional<Replacement> match_rms_norm(const Matcher& m, Value result) {
  return in_either_order(m, result, kMultiply, [&](Value first, Value second) -> std::optional<Replacement> {
    const Shape shape = m.shape_of(first);
    if (shape.empty() || shape.back() < 0) return std::nullopt;
    const Value sum = m.operand(second, "aten::rsqrt", 0);
    const Value mean = m.operand(sum, kAdd, 0);
    const Value x = m.beside(m.operand(mean, "aten::mean.dim", 0, 3), kPower, 2);
    if (x == kNone || m.before_conversion(x) != m.before_conversion(first)) return std::nullopt;
    const Node& averaging = *m.call(mean, "aten::mean.dim", 3);
    const auto dimensions = argument_as<Shape>(averaging, 1);
    const auto eps = number_argument(*m.call(sum, kAdd), 1);
    if (!eps || argument_as<bool>(averaging, 2) != true ||
        (dimensions != Shape{-1} && dimensions != Shape{std::ssize(shape) - 1}))
      return std::nullopt;
    return Replacement{kRmsNorm, {x, Shape{shape.back()}, {}, *eps}};
  });
}

// The weight is fused only if the input is first converted to the weights' type. Under autocast the input may
// have another type, and LibTorch's fused kernel does not take mixed types.
std::optional<Replacement> match_weighted_rms_norm(const Matcher& m, Value result) {
  return in_either_order(
      m, result, kMultiply, [&](Value normalised, Value weight) -> std::optional<Replacement> {
        const Node* norm = m.call(m.before_conversion(normalised), kRmsNorm, 4);
        if (norm == nullptr || !is_left_out(*norm, 2) || argument_as<Shape>(*norm, 1) != m.shape_of(weight) ||
            m.uses().producer(weight) >= 0 || m.aliases().is_written(normalised))
          return std::nullopt;
        const Node* conversion = m.call(m.operand(norm->outputs[0], kRmsNorm, 0, 4), "aten::to.dtype");
        if (conversion == nullptr || argument_as<Deferred>(*conversion, 1) != Deferred::kWeightType)
          return std::nullopt;
        Replacement weighted{kRmsNorm, norm->arguments};
        weighted.arguments.resize(4);
        weighted.arguments[2] = weight;
        return weighted;
      });
}

// Returns the x of which `half` is the first or the second half along the last dimension, or kNone.
Value halved(const Matcher& m, Value half, bool second) {
  const Value x = m.operand(half, "aten::slice.Tensor", 0, 4);
  const Shape shape = m.shape_of(x);
  if (shape.empty() || shape.back() < 2 || shape.back() % 2 != 0) return kNone;
  Shape expected = shape;
  expected.back() /= 2;
  const auto begin = argument_as<std::int64_t>(*m.call(half, "aten::slice.Tensor", 4), 2);
  return m.shape_of(half) == expected && begin == (second ? expected.back() : 0) ? x : kNone;
}

std::optional<Replacement> match_rotary(const Matcher& m, Value result) {
  return in_either_order(m, result, kAdd, [&](Value straight, Value across) -> std::optional<Replacement> {
    const Value x = m.operand(straight, kMultiply, 0);
    const Value cos = m.operand(straight, kMultiply, 1);
    const Value sin = m.operand(across, kMultiply, 1);
    const Value turned = m.operand(across, kMultiply, 0);
    const Node* cat = m.call(turned, "aten::cat");
    if (x == kNone || cos == kNone || sin == kNone || cat == nullptr) return std::nullopt;
    const std::vector<Value> halves = cat->inputs();
    if (halves.size() != 2 || m.shape_of(turned) != m.shape_of(x) || m.shape_of(result) != m.shape_of(x) ||
        halved(m, m.operand(halves[0], "aten::neg", 0), true) != x || halved(m, halves[1], false) != x)
      return std::nullopt;
    return Replacement{kRotary, {x, cos, sin}};
  });
}

bool is_whole_slice(const Node& node) {
  return node.op == "aten::slice.Tensor" && !node.without_gradient &&
         argument_as<std::int64_t>(node, 2) == 0 && argument_as<std::int64_t>(node, 3) == INT64_MAX &&
         is_left_out(node, 4);
}

bool is_idle_dropout(const Node& node) {
  return (matches(node.op, "aten::*dropout") || matches(node.op, "aten::*dropout_")) &&
         node.op != "aten::native_dropout" && node.outputs.size() == 1 &&
         (number_argument(node, 1) == 0 || argument_as<bool>(node, 2) == false);
}

}  // namespace

Graph without_identities(Graph graph) {
  std::vector<int> same_as(graph.value_count);
  std::iota(same_as.begin(), same_as.end(), 0);
  const auto rename = [&](Value& value) { value.index = same_as[value.index]; };
  const Aliases aliases(graph);
  for (int number = -1; Node& node : std::exchange(graph.nodes, {})) {
    ++number;
    for_each_tensor_argument(node, rename);
    // A slice that is written to must stay, since a view may be reshaped in place without its base.
    if (is_idle_dropout(node) || (is_whole_slice(node) && aliases.last_write(node.outputs[0]) < number)) {
      same_as[node.outputs[0].index] = node.inputs().at(0).index;
    } else {
      graph.nodes.push_back(std::move(node));
    }
  }
  std::ranges::for_each(graph.outputs, rename);
  return graph;
}

Graph with_gelu(Graph graph, const BoundOperators& bound) {
  return rewritten(std::move(graph), bound, match_gelu);
}

Graph with_rms_norm(Graph graph, const BoundOperators& bound) {
  return rewritten(rewritten(std::move(graph), bound, match_rms_norm), bound, match_weighted_rms_norm);
}

Graph with_rotary(Graph graph, const BoundOperators& bound) {
  return rewritten(std::move(graph), bound, match_rotary);
}

BoundOperators rotary_operators() {
  static const c10::FunctionSchema kSchema =
      torch::jit::parseSchema("lockstep::rotary(Tensor x, Tensor cos, Tensor sin) -> Tensor");
  const auto call = [](Stack& stack) {
    stack = {rotate(stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor())};
  };
  return {{kRotary, {call, &kSchema}}};
}

}  // namespace lockstep
