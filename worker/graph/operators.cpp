#include "worker/graph/operators.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>

#include "base/error.h"
#include "worker/graph/arithmetic.h"

namespace lockstep {

std::optional<std::size_t> Operator::position_of(std::string_view argument) const {
  if (schema == nullptr) return std::nullopt;
  return schema->argumentIndexWithName(argument);
}

std::optional<Operator> find_operator(const std::string& name) {
  if (auto function = find_arithmetic(name)) return Operator{std::move(function)};
  const std::size_t dot = name.find('.');
  const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  const auto handle = c10::Dispatcher::singleton().findSchema({name.substr(0, dot), overload});
  if (!handle) return std::nullopt;
  return Operator{[op = *handle](Stack& stack) { op.callBoxed(stack); }, &handle->schema(),
                  handle->hasTag(at::Tag::nondeterministic_seeded), handle->hasTag(at::Tag::pointwise)};
}

Operator operator_of(const Node& node) {
  if (auto found = find_operator(node.op)) return *found;
  throw bad_input("'{}' uses the operator {}, which this LibTorch does not have", node.module, node.op);
}

Operator operator_of(const Node& node, const BoundOperators& bound) {
  const auto found = bound.find(node.op);
  return found != bound.end() ? found->second : operator_of(node);
}

bool draws(const Node& node, const Operator& op) {
  if (!op.random) return false;
  const auto off = [&]<typename T>(std::string_view name, T nothing) {
    const auto at = op.position_of(name);
    if (!at || *at >= node.arguments.size()) return at.has_value();
    if (const auto* deferred = std::get_if<Deferred>(&node.arguments[*at]))
      return *deferred == Deferred::kSchemaDefault;
    const T* value = std::get_if<T>(&node.arguments[*at]);
    return value != nullptr && *value == nothing;
  };
  return !off("train", false) && !off("dropout_p", 0.0);
}

bool draws_noise(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    const auto op = find_operator(node.op);
    return op && draws(node, *op);
  });
}

}  // namespace lockstep
