#include "worker/compile/matcher.h"

#include <cmath>

namespace lockstep {

const Node* Matcher::call(Value result, std::string_view op, std::size_t most_arguments) const {
  if (result == kNone || uses_.producer(result) < 0) return nullptr;
  if (aliases_.last_write(result) > uses_.producer(result)) return nullptr;
  const Node& node = graph_.nodes[uses_.producer(result)];
  return node.op == op && node.arguments.size() <= most_arguments && !node.without_gradient ? &node : nullptr;
}

Value Matcher::operand(Value result, std::string_view op, std::size_t position,
                       std::size_t most_arguments) const {
  const Node* node = call(result, op, most_arguments);
  const Value value = node != nullptr ? argument_as<Value>(*node, position).value_or(kNone) : kNone;
  return value != kNone && aliases_.last_write(value) < uses_.producer(result) ? value : kNone;
}

Value Matcher::beside(Value result, std::string_view op, double number) const {
  const Value first = operand(result, op, 0);
  if (first == kNone) return kNone;
  const std::optional<double> second = number_argument(*call(result, op), 1);
  return second && std::abs(*second - number) < 1e-15 ? first : kNone;
}

Value Matcher::before_conversion(Value value) const {
  const Value before = operand(value, "aten::to.dtype", 0);
  const auto type = graph_.types.find(before.index);
  const bool changes_nothing = type != graph_.types.end() && graph_.types.contains(value.index) &&
                               graph_.types.at(value.index).type == type->second.type;
  return changes_nothing ? before : value;
}

}  // namespace lockstep
