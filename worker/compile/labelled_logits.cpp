#include "worker/compile/labelled_logits.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/linear.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "worker/graph/aliases.h"
#include "worker/kernels/cross_entropy.h"

namespace lockstep {
namespace {

constexpr const char* kLinearCrossEntropy = "lockstep::linear_cross_entropy";
constexpr std::size_t kLossArguments = 6;

bool is_summed_cross_entropy(const Node& node) {
  const auto* reduction = node.arguments.size() > 3 ? std::get_if<std::int64_t>(&node.arguments[3]) : nullptr;
  return node.op == "aten::cross_entropy_loss" && reduction != nullptr && *reduction == at::Reduction::Sum;
}

// The nodes from a linear layer to the loss's logits.
struct Head {
  Node* linear = nullptr;
  std::vector<Node*> slices;  // which may as well cut the layer's input; last first
  std::vector<Node*> absorbed;
  Argument type;  // that the logits are converted to, or None
};

class HeadFinder {
 public:
  explicit HeadFinder(Graph& graph) : graph_(graph), aliases_(graph), readers_(graph.value_count) {
    for (const Value output : graph.outputs) ++readers_[output.index];
    for (Node& node : graph.nodes) {
      for (const Value input : node.inputs()) ++readers_[input.index];
      for (const Value output : node.outputs) producers_[output.index] = &node;
    }
  }

  std::optional<Head> find(const Node& loss) const {
    Value value = std::get<Value>(loss.arguments[0]);
    const Shape logits = shape_of(value);
    if (logits.size() != 2 || logits[1] < 0 || shape_of(std::get<Value>(loss.arguments[1])).size() != 1)
      return std::nullopt;
    for (Head head; readers_[value.index] == 1 && producers_.contains(value.index);) {
      Node* node = producers_.at(value.index);
      const Shape shape = shape_of(value);
      if (node->without_gradient || node->without_autocast || shape.empty() || shape.back() != logits[1])
        break;
      if (node->op == "aten::linear") {
        head.linear = node;
        const bool stays = std::ranges::all_of(node->inputs(), [&](Value input) {
          return aliases_.last_write(input) < node - graph_.nodes.data();
        });
        return shape.size() > 2 && stays ? std::optional(head) : std::nullopt;
      }
      if (!absorb(*node, head)) break;
      value = std::get<Value>(node->arguments[0]);
    }
    return std::nullopt;
  }

 private:
  Shape shape_of(Value value) const {
    const auto type = graph_.types.find(value.index);
    return type != graph_.types.end() ? type->second.shape : Shape();
  }

  // Whether the node keeps each row of logits whole.
  bool absorb(Node& node, Head& head) const {
    if (node.op == "aten::slice.Tensor") {
      const auto* dim = node.arguments.size() > 1 ? std::get_if<std::int64_t>(&node.arguments[1]) : nullptr;
      head.slices.push_back(&node);
      return dim != nullptr && *dim != -1 && *dim + 1 != std::ssize(shape_of(node.outputs[0]));
    }
    head.absorbed.push_back(&node);
    if (node.op == "aten::to.dtype" && std::holds_alternative<std::monostate>(head.type)) {
      head.type = node.arguments.at(1);
      return true;
    }
    const bool flattens =
        node.op == "aten::reshape" || node.op == "aten::view" || node.op == "aten::flatten.using_ints";
    return node.op == "aten::contiguous" || (flattens && head.slices.empty());
  }

  Graph& graph_;
  Aliases aliases_;
  std::vector<int> readers_;
  std::map<int, Node*> producers_;
};

std::optional<at::Tensor> optional_tensor(const c10::IValue& value) { return value.toOptional<at::Tensor>(); }

void linear_cross_entropy(Stack& stack) {
  const at::Tensor hidden = stack[0].toTensor().flatten(0, -2);
  const at::Tensor& all_labels = stack[1].toTensor();
  const std::int64_t ignored = stack[4].toInt();
  TORCH_CHECK(all_labels.numel() == hidden.size(0), "there are ", all_labels.numel(), " labels for ",
              hidden.size(0), " rows of logits");
  const at::Tensor rows = all_labels.ne(ignored).nonzero().squeeze(1);
  const at::Tensor labels = all_labels.index_select(0, rows);
  at::Tensor logits =
      at::linear(hidden.index_select(0, rows), stack[6].toTensor(), optional_tensor(stack[7]));
  if (!stack[8].isNone()) logits = logits.to(stack[8].toScalarType());
  const bool plain = stack[2].isNone() && stack[5].toDouble() == 0 && labels.scalar_type() == at::kLong;
  stack = {plain && suits_wide_cross_entropy(logits) && !labels.lt(0).any().item<bool>()
               ? wide_cross_entropy(logits, labels)
               : at::cross_entropy_loss(logits, labels, optional_tensor(stack[2]), at::Reduction::Sum,
                                        ignored, stack[5].toDouble())};
}

}  // namespace

Graph with_labelled_logits(Graph graph) {
  const HeadFinder finder(graph);
  std::set<const Node*> gone;
  for (Node& loss : graph.nodes) {
    const std::optional<Head> head = is_summed_cross_entropy(loss) ? finder.find(loss) : std::nullopt;
    if (!head) continue;
    std::vector<Argument> layer = head->linear->arguments;
    layer.resize(3);
    for (Node* slice : head->slices | std::views::reverse) {
      slice->arguments[0] = std::exchange(layer[0], slice->outputs[0]);
      graph.types.erase(slice->outputs[0].index);
    }
    loss.op = kLinearCrossEntropy;
    loss.module = head->linear->module;
    loss.arguments[0] = layer[0];
    loss.arguments.resize(kLossArguments, Deferred::kSchemaDefault);
    loss.arguments.insert(loss.arguments.end(), {layer[1], layer[2], head->type});
    gone.insert(head->linear);
    gone.insert(head->absorbed.begin(), head->absorbed.end());
  }
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    if (!gone.contains(&node)) nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  return graph;
}

BoundOperators labelled_logits() {
  static const c10::FunctionSchema kSchema = torch::jit::parseSchema(
      "lockstep::linear_cross_entropy(Tensor input, Tensor target, Tensor? weight=None, int reduction=2, int "
      "ignore_index=-100, float label_smoothing=0., Tensor? matrix=None, Tensor? bias=None, ScalarType? "
      "dtype=None) -> Tensor");
  return {{kLinearCrossEntropy, {linear_cross_entropy, &kSchema}}};
}

}  // namespace lockstep
