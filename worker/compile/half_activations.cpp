#include "worker/compile/half_activations.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/names.h"

namespace lockstep {
namespace {

constexpr std::array kFills{"aten::masked_fill*",    "aten::fill*",          "aten::index_fill*",
                            "aten::full*",           "aten::new_full",       "aten::clamp*",
                            "aten::where.Scalar*",   "aten::scatter*.value", "aten::pad",
                            "aten::constant_pad_nd", "aten::scalar_tensor"};
// These operators write their last tensor into their first.
constexpr std::array kScatters{"aten::index_add*",    "aten::index_copy*",     "aten::index_put*",
                               "aten::index_reduce*", "aten::masked_scatter*", "aten::scatter*"};

bool is_any_of(const Node& node, std::span<const char* const> patterns) {
  return std::ranges::any_of(patterns, [&](const char* pattern) { return matches(node.op, pattern); });
}

double largest_in(at::ScalarType type) {
  return type == at::kHalf       ? static_cast<double>(std::numeric_limits<at::Half>::max())
         : type == at::kBFloat16 ? static_cast<double>(std::numeric_limits<at::BFloat16>::max())
                                 : INFINITY;
}

bool may_overflow(const Argument& argument) {
  const auto* number = std::get_if<double>(&argument);
  return number != nullptr && std::isfinite(*number) && std::abs(*number) > largest_in(at::kHalf);
}

// Returns the type that a call asks for, or else the type of its first floating tensor.
at::ScalarType result_type_of(const Operator& op, const Stack& stack) {
  if (const auto dtype = op.position_of("dtype"); dtype && !stack[*dtype].isNone())
    return stack[*dtype].toScalarType();
  const auto first = std::ranges::find_if(stack, [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().is_floating_point();
  });
  return first != stack.end() ? first->toTensor().scalar_type() : at::kFloat;
}

Operator saturating(Operator op) {
  op.call = [original = op](Stack& stack) {
    const double largest = largest_in(result_type_of(original, stack));
    for (c10::IValue& value : stack) {
      if (value.isDouble() && std::isfinite(value.toDouble()))
        value = std::clamp(value.toDouble(), -largest, largest);
    }
    original.call(stack);
  };
  return op;
}

// Returns the source if the node scatters a floating tensor into another, and null otherwise.
Value* scattered_by(Node& node, const Graph& graph) {
  if (!is_any_of(node, kScatters)) return nullptr;
  Value* last = nullptr;
  for_each_tensor_argument(node, [&](Value& value) { last = &value; });
  const auto type = last != nullptr ? graph.types.find(last->index) : graph.types.end();
  return type != graph.types.end() && is_floating(type->second.type) ? last : nullptr;
}

}  // namespace

void allow_half_activations(BoundGraph& bound, const CompileOptions& /*options*/) {
  Graph& graph = bound.graph;
  for (Node& node : std::exchange(graph.nodes, {})) {
    if (is_any_of(node, kFills) && std::ranges::any_of(node.arguments, may_overflow))
      bound.operators.try_emplace(node.op, saturating(operator_of(node)));
    if (Value* source = scattered_by(node, graph)) {
      Node& conversion = graph.nodes.emplace_back(node);
      conversion.op = "aten::type_as";
      conversion.arguments = {*source, node.arguments.at(0)};
      conversion.outputs = {graph.new_value()};
      graph.types[conversion.outputs[0].index] = graph.types.at(source->index);
      *source = conversion.outputs[0];
    }
    graph.nodes.push_back(std::move(node));
  }
}

}  // namespace lockstep
