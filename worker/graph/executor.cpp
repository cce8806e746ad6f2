#include "worker/graph/executor.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <optional>
#include <ranges>

#include "base/error.h"

namespace lockstep {
namespace {

c10::OperatorHandle find_operator(const Node& node) {
  const std::size_t dot = node.op.find('.');
  const std::string overload = dot == std::string::npos ? "" : node.op.substr(dot + 1);
  auto handle = c10::Dispatcher::singleton().findSchema({node.op.substr(0, dot), overload});
  if (!handle)
    throw bad_input("'{}' uses the operator {}, which this LibTorch does not have", node.module, node.op);
  return *handle;
}

// Tensors are left as None, for each run to fill in.
c10::IValue constant_of(const Argument& argument) {
  return std::visit(
      []<typename T>(const T& value) -> c10::IValue {
        if constexpr (std::is_same_v<T, std::monostate> || std::is_same_v<T, Value> ||
                      std::is_same_v<T, std::vector<Value>>) {
          return {};
        } else {
          return value;
        }
      },
      argument);
}

std::vector<c10::IValue> constants_of(const Node& node, const c10::FunctionSchema& schema) {
  std::vector<c10::IValue> stack;
  std::ranges::transform(node.arguments, std::back_inserter(stack), constant_of);
  while (stack.size() < schema.arguments().size()) {
    const auto& fallback = schema.arguments()[stack.size()].default_value();
    if (!fallback) break;
    stack.push_back(*fallback);
  }
  if (stack.size() != schema.arguments().size()) {
    throw bad_input("'{}' gives {} {} arguments, not {}", node.module, node.op, node.arguments.size(),
                    schema.arguments().size());
  }
  return stack;
}

}  // namespace

struct Executor::Instruction {
  const Node* node;
  BoundOperators::mapped_type bound;
  std::optional<c10::OperatorHandle> handle;
  std::vector<c10::IValue> constants;
  std::vector<Value> last_uses;

  Tensors call(const Tensors& values) const {
    return handle ? call_dispatcher(*handle, values) : call_bound(values);
  }

  Tensors call_bound(const Tensors& values) const {
    Tensors tensors;
    for (const Argument& argument : node->arguments) {
      if (const auto* value = std::get_if<Value>(&argument)) tensors.push_back(values[value->index]);
      if (std::holds_alternative<std::monostate>(argument)) tensors.emplace_back();
    }
    return bound(*node, tensors);
  }

  Tensors call_dispatcher(const c10::OperatorHandle& op, const Tensors& values) const {
    std::vector<c10::IValue> stack = constants;
    for (std::size_t i = 0; i < node->arguments.size(); ++i) {
      if (const auto* value = std::get_if<Value>(&node->arguments[i])) stack[i] = values[value->index];
      if (const auto* list = std::get_if<std::vector<Value>>(&node->arguments[i])) {
        Tensors tensors;
        for (const Value element : *list) tensors.push_back(values[element.index]);
        stack[i] = tensors;
      }
    }
    op.callBoxed(stack);
    if (stack.size() == 1 && stack[0].isTensorList()) return stack[0].toTensorVector();
    Tensors results;
    for (c10::IValue& result : stack) results.push_back(std::move(result).toTensor());
    return results;
  }
};

Executor::Executor(Graph graph, const NamedTensors& tensors, const BoundOperators& bound)
    : graph_(std::move(graph)), initial_values_(graph_.value_count) {
  for (const auto& [name, tensor] : tensors) {
    if (const auto used = graph_.tensors.find(name); used != graph_.tensors.end())
      initial_values_[used->second.index] = tensor;
  }
  for (const Node& node : graph_.nodes) {
    Instruction& instruction = instructions_.emplace_back(&node);
    if (const auto found = bound.find(node.op); found != bound.end()) {
      instruction.bound = found->second;
    } else {
      instruction.constants = constants_of(node, instruction.handle.emplace(find_operator(node)).schema());
    }
  }

  // Walking backwards, the first mention of a value is its last use, after which its memory can go.
  std::vector<bool> needed_later(graph_.value_count);
  for (const Value output : graph_.outputs) needed_later[output.index] = true;
  for (Instruction& instruction : std::views::reverse(instructions_)) {
    for (const std::vector<Value>& mentioned : {instruction.node->outputs, instruction.node->inputs()}) {
      for (const Value value : mentioned) {
        if (!needed_later[value.index]) instruction.last_uses.push_back(value);
        needed_later[value.index] = true;
      }
    }
  }
}

Executor::~Executor() = default;

Tensors Executor::run(const Tensors& inputs, const Observer& observer) const {
  if (inputs.size() != graph_.inputs.size()) {
    throw bad_input("the model takes {} inputs, but the task gives it {}", graph_.inputs.size(),
                    inputs.size());
  }
  Tensors values = initial_values_;
  for (std::size_t i = 0; i < inputs.size(); ++i) values[graph_.inputs[i].index] = inputs[i];

  for (const Instruction& instruction : instructions_) {
    const Node& node = *instruction.node;
    Tensors results;
    try {
      results = instruction.call(values);
    } catch (const c10::Error& error) {
      throw failure("{} in '{}': {}", node.op, node.module, error.what_without_backtrace());
    }
    if (!results.empty()) observer(node, results.front());
    for (std::size_t i = 0; i < node.outputs.size(); ++i)
      values[node.outputs[i].index] = std::move(results.at(i));
    for (const Value value : instruction.last_uses) values[value.index].reset();
  }

  Tensors outputs;
  for (const Value output : graph_.outputs) outputs.push_back(values[output.index]);
  return outputs;
}

}  // namespace lockstep
