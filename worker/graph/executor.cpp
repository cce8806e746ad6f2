#include "worker/graph/executor.h"

#include <ATen/ScalarOps.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/List.h>
#include <ATen/record_function.h>
#include <c10/core/GradMode.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "base/error.h"

namespace lockstep {
namespace {

c10::TypePtr without_optional(const c10::TypePtr& type) {
  const auto* optional = type->castRaw<c10::OptionalType>();
  return optional != nullptr ? optional->getElementType() : type;
}

// Applies the conversions that Python's argument parser makes.
c10::IValue coerce(c10::IValue value, const c10::Argument* formal) {
  if (formal == nullptr || value.isTensor()) return value;
  const c10::TypePtr type = without_optional(formal->type());
  if (value.isScalar() && type->kind() == c10::TypeKind::TensorType)
    return at::native::wrapped_scalar_tensor(value.toScalar());
  if (value.isInt() && type->kind() == c10::TypeKind::FloatType) return static_cast<double>(value.toInt());
  if (value.isInt() && type->kind() == c10::TypeKind::ListType)
    return Shape(formal->N().value_or(1), value.toInt());
  return value;
}

c10::IValue resolve(Deferred deferred, const c10::Argument* formal, at::TensorOptions weights) {
  if (deferred == Deferred::kDevice) return weights.device();
  if (deferred == Deferred::kWeightType || deferred == Deferred::kAutocastType)
    return c10::typeMetaToScalarType(weights.dtype());
  if (formal != nullptr) {
    if (const auto& fallback = formal->default_value()) return *fallback;
  }
  throw bad_input("its argument '{}' is missing", formal != nullptr ? formal->name() : "");
}

template <typename T>
constexpr bool kHoldsValues =
    std::is_same_v<T, Value> || std::is_same_v<T, std::vector<Value>> || std::is_same_v<T, std::vector<Size>>;

// Arguments that refer to graph values become None, and each run fills them in.
c10::IValue constant_of(const Argument& argument, const c10::Argument* formal, at::TensorOptions weights) {
  return std::visit(
      [&]<typename T>(const T& value) -> c10::IValue {
        if constexpr (std::is_same_v<T, Deferred>) {
          return resolve(value, formal, weights);
        } else if constexpr (std::is_same_v<T, Complex>) {
          return coerce(c10::complex<double>(value.real, value.imaginary), formal);
        } else if constexpr (std::is_same_v<T, std::monostate> || kHoldsValues<T>) {
          return {};
        } else {
          return coerce(value, formal);
        }
      },
      argument);
}

c10::IValue tensor_list(const std::vector<Value>& list, const Stack& values, const c10::Argument* formal) {
  if (formal != nullptr && *formal->type() == *c10::ListType::ofOptionalTensors()) {
    c10::List<std::optional<at::Tensor>> tensors;
    for (const Value value : list)
      tensors.push_back(value.index < 0 ? std::nullopt : std::optional(values[value.index].toTensor()));
    return tensors;
  }
  Tensors tensors;
  for (const Value value : list) tensors.push_back(values.at(value.index).toTensor());
  return tensors;
}

Shape size_list(const std::vector<Size>& list, const Stack& values) {
  Shape sizes;
  for (const Size& size : list) {
    const auto* value = std::get_if<Value>(&size);
    sizes.push_back(value != nullptr ? values[value->index].toScalar().toLong()
                                     : std::get<std::int64_t>(size));
  }
  return sizes;
}

void store_results(Stack& results, const Node& node, Stack& values) {
  std::size_t stored = 0;
  const auto store = [&](c10::IValue result) {
    if (stored < node.outputs.size()) values[node.outputs[stored++].index] = std::move(result);
  };
  for (c10::IValue& result : results) {
    if (result.isTensorList()) {
      for (at::Tensor& tensor : result.toTensorVector()) store(std::move(tensor));
    } else {
      store(std::move(result));
    }
  }
  if (stored < node.outputs.size())
    throw bad_input("it gave {} results, not {}", stored, node.outputs.size());
}

}  // namespace

struct Executor::Instruction {
  const Node* node;
  Operator op;
  bool is_bound;
  c10::DeviceType device;
  Stack constants;
  std::vector<Value> last_uses;

  const c10::Argument* formal(std::size_t i) const {
    return op.schema != nullptr ? &op.schema->arguments()[i] : nullptr;
  }

  void prepare(at::TensorOptions weights) {
    const std::size_t given = node->arguments.size();
    const std::size_t count = op.schema != nullptr ? op.schema->arguments().size() : given;
    if (given > count) throw bad_input("it takes {} arguments, not {}", count, given);
    for (std::size_t i = 0; i < count; ++i)
      constants.push_back(
          constant_of(i < given ? node->arguments[i] : Deferred::kSchemaDefault, formal(i), weights));
  }

  void run(Stack& values, const Interpreter& interpreter) const {
    Stack stack = constants;
    for (std::size_t i = 0; i < node->arguments.size(); ++i) {
      const Argument* argument = &node->arguments[i];
      if (const auto* value = std::get_if<Value>(argument))
        stack[i] = coerce(values[value->index], formal(i));
      if (const auto* list = std::get_if<std::vector<Value>>(argument))
        stack[i] = tensor_list(*list, values, formal(i));
      if (const auto* list = std::get_if<std::vector<Size>>(argument)) stack[i] = size_list(*list, values);
      if (const auto* deferred = std::get_if<Deferred>(argument); deferred != nullptr &&
                                                                  *deferred == Deferred::kAutocastType &&
                                                                  at::autocast::is_autocast_enabled(device))
        stack[i] = at::autocast::get_autocast_dtype(device);
    }
    const c10::AutoGradMode gradients(c10::GradMode::is_enabled() && !node->without_gradient);
    const c10::impl::ExcludeDispatchKeyGuard precision(node->without_autocast ? c10::autocast_dispatch_keyset
                                                                              : c10::DispatchKeySet());
    at::RecordFunction for_profile(at::RecordScope::FUNCTION);  // Dispatcher calls profile themselves.
    if (is_bound && for_profile.isActive()) for_profile.before(node->op.c_str());
    interpreter(*node, op, stack);
    store_results(stack, *node, values);
    for (const Value value : last_uses) values[value.index] = {};
  }

  // Runs `action`, and adds the node and the `shapes` of the graph's inputs to any error that it throws.
  void blame(const auto& action, const std::vector<Shape>& shapes = {}) const {
    const auto failure_of_node = [&](std::string_view cause) {
      return failure("{} in '{}'{}: {}", node->op, node->module,
                     shapes.empty() ? "" : fmt::format(", on a batch of {}", fmt::join(shapes, " and ")),
                     cause);
    };
    try {
      action();
    } catch (const c10::OutOfMemoryError&) {
      throw;  // Running out of memory is not this node's fault.
    } catch (const c10::Error& error) {
      if (node->op.starts_with("aten::_assert")) throw bad_input("{}", error.what_without_backtrace());
      throw failure_of_node(error.what_without_backtrace());
    } catch (const Error& error) {
      if (error.code() != ExitCode::kBadInput) throw;
      throw bad_input("{} in '{}': {}", node->op, node->module, error.what());
    } catch (const std::runtime_error& error) {  // LibTorch throws this when a number overflows its type.
      throw failure_of_node(error.what());
    }
  }
};

Executor::Executor(std::shared_ptr<const Graph> graph, const BoundOperators& bound, at::TensorOptions weights,
                   std::vector<Segment> recomputed)
    : graph_(std::move(graph)), recomputed_(std::move(recomputed)), device_(weights.device()) {
  for (const Node& node : graph_->nodes) {
    Instruction& instruction =
        instructions_.emplace_back(&node, operator_of(node, bound), bound.contains(node.op), device_.type());
    instruction.blame([&] { instruction.prepare(weights); });
  }

  // Walking backwards, the first mention of a value is its last use, after which its memory can be freed.
  std::vector<bool> needed_later(graph_->value_count);
  for (const Value output : graph_->outputs) needed_later[output.index] = true;
  for (Instruction& instruction : std::views::reverse(instructions_)) {
    for (const std::vector<Value>& mentioned : {instruction.node->outputs, instruction.node->inputs()}) {
      for (const Value value : mentioned) {
        if (!needed_later[value.index]) instruction.last_uses.push_back(value);
        needed_later[value.index] = true;
      }
    }
  }
}

Executor::Executor(Executor&&) noexcept = default;
Executor::~Executor() = default;

void Executor::run_nodes(std::size_t begin, std::size_t end, Stack& values, const Interpreter& interpreter,
                         const std::vector<Shape>& batch) const {
  for (const Instruction& instruction : std::span(instructions_).subspan(begin, end - begin))
    instruction.blame([&] { instruction.run(values, interpreter); }, batch);
}

Tensors Executor::run(const Tensors& parameters, const Tensors& inputs,
                      const Interpreter& interpreter) const {
  if (inputs.size() != graph_->inputs.size())
    throw bad_input("the model takes {} inputs, but the task gives it {}", graph_->inputs.size(),
                    inputs.size());
  Stack values(graph_->value_count);
  for (std::size_t i = 0; const auto& [name, value] : graph_->tensors)
    values[value.index] = parameters.at(i++);
  std::vector<Shape> batch;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    values[graph_->inputs[i].index] = inputs[i];
    batch.push_back(inputs[i].sizes().vec());
  }

  std::size_t next = 0;
  for (const Segment& segment : recomputed_) {
    run_nodes(std::exchange(next, segment.end), segment.begin, values, interpreter, batch);
    run_checkpointed(segment, values, device_, [this, &segment, interpreter, batch](Stack& segment_values) {
      run_nodes(segment.begin, segment.end, segment_values, interpreter, batch);
    });
  }
  run_nodes(next, instructions_.size(), values, interpreter, batch);
  return outputs_in(values);
}

Tensors Executor::call(const Stack& inputs) const {
  Stack values(graph_->value_count);
  for (std::size_t i = 0; i < inputs.size(); ++i) values[graph_->inputs.at(i).index] = inputs[i];
  run_nodes(0, instructions_.size(), values,
            [](const Node&, const Operator& op, Stack& stack) { op.call(stack); }, {});
  return outputs_in(values);
}

Tensors Executor::outputs_in(const Stack& values) const {
  Tensors outputs;
  for (const Value output : graph_->outputs) outputs.push_back(values[output.index].toTensor());
  return outputs;
}

}  // namespace lockstep
