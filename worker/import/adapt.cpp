#include "worker/import/adapt.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "worker/graph/aliases.h"
#include "worker/graph/operators.h"

namespace lockstep {
namespace {

constexpr std::string_view kExportRemedy =
    "write the archive with lockstep.export(model, example_args, path)";

bool is_reshape(const Node& node) {
  return node.op == "aten::reshape" || node.op == "aten::view" || node.op == "aten::_unsafe_view";
}

Argument* argument_named(Node& node, std::initializer_list<std::string_view> names) {
  const Operator op = operator_of(node);
  for (const std::string_view name : names) {
    if (const auto at = op.position_of(name); at && *at < node.arguments.size()) return &node.arguments[*at];
  }
  return nullptr;
}

// A BatchNorm without running statistics uses the batch's statistics in both modes.
bool has_running_statistics(Node& node) {
  const Argument* mean = argument_named(node, {"running_mean"});
  return mean != nullptr && std::holds_alternative<Value>(*mean);
}

bool is_zero(const Argument* number) {
  const auto* real = std::get_if<double>(number);
  return real != nullptr && *real == 0;
}

// Returns the node's training flag, or null if it has none that affects the result.
bool* mode_switch(Node& node) {
  if (argument_named(node, {"running_mean"}) != nullptr && !has_running_statistics(node)) return nullptr;
  if (is_zero(argument_named(node, {"p", "dropout"}))) return nullptr;
  return std::get_if<bool>(argument_named(node, {"train", "training", "use_input_stats"}));
}

}  // namespace

Graph evaluation_graph(Graph training) {
  std::set<int> counters;
  for (const auto& [name, value] : training.tensors) {
    if (name.ends_with("num_batches_tracked")) counters.insert(value.index);
  }
  std::erase_if(training.nodes, [&](const Node& node) {
    const auto inputs = node.inputs();
    return node.op.starts_with("aten::add_") && inputs.size() == 1 && counters.contains(inputs[0].index);
  });

  std::optional<std::string> evaluating;
  bool any_training = false;
  for (Node& node : training.nodes) {
    if (bool* on = mode_switch(node)) {
      if (!*on) evaluating = node.module;
      any_training = std::exchange(*on, false) || any_training;
    } else if (node.op == "aten::scaled_dot_product_attention") {
      if (Argument* probability = argument_named(node, {"dropout_p"})) *probability = 0.0;
    } else if (operator_of(node).random && argument_named(node, {"train"}) == nullptr) {
      throw bad_input(
          "'{}' draws random numbers with {}, and what it does in evaluation is not in the archive; {}",
          node.module, node.op, kExportRemedy);
    }
  }
  if (evaluating && !any_training)
    throw bad_input("it was exported in evaluation mode (see '{}'); {}", *evaluating, kExportRemedy);

  return training;
}

void refuse_writes_in_evaluation(Graph graph) {
  const Aliases aliases(graph);
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    const bool* updates = mode_switch(graph.nodes[i]);
    if (has_running_statistics(graph.nodes[i]) && updates != nullptr && !*updates) continue;
    for (const Value written : aliases.written_by(i)) {
      const auto tensor = std::ranges::find(graph.tensors, written.index,
                                            [](const auto& entry) { return entry.second.index; });
      if (tensor != graph.tensors.end())
        throw bad_input("it would change '{}' in evaluation too; do that only if self.training, and {}",
                        tensor->first, kExportRemedy);
    }
  }
}

void spell_out_sizes(Program& program) {
  for (Node& node : program.graph.nodes) {
    if (!is_reshape(node) || node.arguments.size() < 2 || node.outputs.empty()) continue;
    auto* sizes = std::get_if<std::vector<Size>>(&node.arguments[1]);
    const auto type = program.graph.types.find(node.outputs[0].index);
    if (sizes == nullptr || type == program.graph.types.end() || type->second.shape.size() != sizes->size())
      continue;
    for (std::size_t i = 1; i < sizes->size(); ++i) {
      if (auto* size = std::get_if<std::int64_t>(&(*sizes)[i]); size != nullptr && *size == -1)
        *size = type->second.shape[i];
    }
  }
}

// The rewrite is safe only if every tensor that depends on the input has the batch as its first dimension,
// and the batch size appears only as the first size of a reshape.
void free_batch_size(Program& program) {
  Graph& graph = program.graph;
  const auto rows = [&](Value value) {
    const auto found = program.graph.types.find(value.index);
    return found == program.graph.types.end() || found->second.shape.empty() ? 0 : found->second.shape[0];
  };
  const std::int64_t batch = rows(graph.inputs[0]);
  if (batch < 0) return;

  std::set<int> batched;
  for (const Value input : graph.inputs) batched.insert(input.index);
  const Value size = graph.new_value();
  for (Node& node : graph.nodes) {
    const bool depends =
        std::ranges::any_of(node.inputs(), [&](Value value) { return batched.contains(value.index); });
    const auto* sizes = std::get_if<Shape>(argument_named(node, {"size", "shape"}));
    const auto* axis = std::get_if<std::int64_t>(argument_named(node, {"dim", "dim0"}));
    const auto* other_axis = std::get_if<std::int64_t>(argument_named(node, {"dim1"}));
    const auto* order = std::get_if<Shape>(argument_named(node, {"dims"}));
    bool safe = true;
    if (depends && is_reshape(node) && sizes != nullptr && !sizes->empty()) {
      std::vector<Size> freed(sizes->begin(), sizes->end());
      freed[0] = size;
      node.arguments[1] = freed;
    } else if (sizes != nullptr && !sizes->empty()) {
      safe = sizes->front() != batch || (is_reshape(node) && !depends);
    }
    if (depends) {
      const bool along_batch = (axis != nullptr && *axis == 0) ||
                               (other_axis != nullptr && *other_axis == 0) ||
                               (order != nullptr && !order->empty() && order->front() != 0);
      safe = safe && !along_batch &&
             std::ranges::all_of(node.outputs, [&](Value value) { return rows(value) == batch; });
      for (const Value output : node.outputs) batched.insert(output.index);
    }
    if (!safe)
      throw bad_input("its batch size is fixed at {}, and {} in '{}' depends on that; {}", batch, node.op,
                      node.module, kExportRemedy);
  }
  graph.nodes.insert(graph.nodes.begin(), {"aten::sym_size.int", {graph.inputs[0], std::int64_t{0}}, {size}});
}

void replace_views(Graph& graph) {
  for (Node& node : graph.nodes) {
    if (is_reshape(node)) node.op = "aten::reshape";
    if (node.op == "aten::view_as") node.op = "aten::reshape_as";
  }
}

bool needs_default_strides(const Graph& graph) {
  const Aliases aliases(graph);
  std::vector<std::int64_t> last_read(graph.value_count, -1);
  for (std::int64_t i = 0; const Node& node : graph.nodes) {
    for (const Value value : node.inputs()) last_read[value.index] = i;
    ++i;
  }
  for (const Value output : graph.outputs) last_read[output.index] = std::ssize(graph.nodes);

  for (const auto& [name, value] : graph.tensors) last_read[value.index] = std::ssize(graph.nodes);

  std::vector<std::int64_t> root_read(last_read);  // This is, by root, the last read of any alias so far.
  for (std::int64_t i = 0; const Node& node : graph.nodes) {
    if (node.op.starts_with("aten::as_strided") || node.op.starts_with("aten::sym_stride")) return true;
    const bool may_copy = is_reshape(node) || node.op == "aten::view_as" || node.op == "aten::reshape_as" ||
                          node.op.starts_with("aten::flatten") || node.op == "aten::contiguous";
    for (const Value output : node.outputs) {
      std::int64_t& read = root_read[aliases.root(output).index];
      if (may_copy && aliases.last_write(output) > i && read > i) return true;
      read = std::max(read, last_read[output.index]);
    }
    ++i;
  }
  return false;
}

}  // namespace lockstep
