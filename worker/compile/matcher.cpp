#include "worker/compile/matcher.h"

#include <cmath>

namespace lockstep {

bool Matcher::have_one_type(Value a, Value b) const {
  return graph_.types.contains(a.index) && graph_.types.contains(b.index) &&
         graph_.types.at(a.index).type == graph_.types.at(b.index).type;
}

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
  return have_one_type(before, value) ? before : value;
}

}  // namespace lockstep
