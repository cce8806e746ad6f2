#include "worker/graph/graph.h"

#include <algorithm>

namespace lockstep {

std::vector<Value> values_in(const Argument& argument) {
  std::vector<Value> values;
  if (const auto* value = std::get_if<Value>(&argument)) values.push_back(*value);
  if (const auto* list = std::get_if<std::vector<Value>>(&argument))
    std::ranges::copy_if(*list, std::back_inserter(values), [](Value value) { return value.index >= 0; });
  if (const auto* sizes = std::get_if<std::vector<Size>>(&argument)) {
    for (const Size& size : *sizes) {
      if (const auto* value = std::get_if<Value>(&size)) values.push_back(*value);
    }
  }
  return values;
}

void for_each_tensor_argument(Node& node, const std::function<void(Value&)>& visit) {
  for (Argument& argument : node.arguments) {
    if (auto* value = std::get_if<Value>(&argument)) visit(*value);
    if (auto* list = std::get_if<std::vector<Value>>(&argument)) {
      for (Value& value : *list) {
        if (value.index >= 0) visit(value);
      }
    }
  }
}

std::vector<Value> Node::inputs() const {
  std::vector<Value> values;
  for (const Argument& argument : arguments)
    std::ranges::copy(values_in(argument), std::back_inserter(values));
  return values;
}

}  // namespace lockstep
