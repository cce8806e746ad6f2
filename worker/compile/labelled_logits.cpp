#include "worker/compile/labelled_logits.h"

#include <ATen/core/Reduction.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "loader/dataset.h"
#include "worker/graph/aliases.h"
#include "worker/graph/uses.h"
#include "worker/kernels/cross_entropy.h"
#include "worker/kernels/linear_cross_entropy.h"

namespace lockstep {
namespace {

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
  explicit HeadFinder(Graph& graph) : graph_(graph), aliases_(graph), uses_(graph) {}

  std::optional<Head> find(const Node& loss) const {
    Value value = std::get<Value>(loss.arguments[0]);
    const Shape logits = shape_of(value);
    if (logits.size() != 2 || logits[1] < 0 || shape_of(std::get<Value>(loss.arguments[1])).size() != 1)
      return std::nullopt;
    for (Head head; uses_.readers(value).size() == 1 && uses_.producer(value) >= 0;) {
      Node* node = &graph_.nodes[uses_.producer(value)];
      const Shape shape = shape_of(value);
      if (node->without_gradient || node->without_autocast || shape.empty() || shape.back() != logits[1])
        break;
      if (node->op == "aten::linear" || is_product_with_matrix(*node)) {
        head.linear = node;
        const bool stays = std::ranges::all_of(
            node->inputs(), [&](Value input) { return aliases_.last_write(input) < uses_.producer(value); });
        const bool is_of_tokens =
            (shape.size() > 2 && node->op == "aten::linear") || logits[1] >= kLeastVocabulary;
        return is_of_tokens && stays ? std::optional(head) : std::nullopt;
      }
      if (!absorb(*node, head)) break;
      value = std::get<Value>(node->arguments[0]);
    }
    return std::nullopt;
  }

 private:
  Shape shape_of(Value value) const { return shape_in(graph_, value); }

  // As a tied head is often written: hidden @ embedding.T
  bool is_product_with_matrix(const Node& node) const {
    return (node.op == "aten::matmul" || node.op == "aten::mm") && shape_of(node.inputs().at(1)).size() == 2;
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
  Uses uses_;
};

at::Tensor tensor_if_any(const c10::IValue& value) {
  return value.isNone() ? at::Tensor() : value.toTensor();
}

void call_linear_cross_entropy(Stack& stack) {
  at::Tensor hidden = stack[0].toTensor().flatten(0, -2);
  at::Tensor labels = stack[1].toTensor();
  const OutputLayer layer{.weight = stack[6].toTensor(),
                          .bias = tensor_if_any(stack[7]),
                          .class_weights = tensor_if_any(stack[2]),
                          .ignored_label = stack[4].toInt(),
                          .label_smoothing = stack[5].toDouble(),
                          .logits_type = stack[8].toOptional<at::ScalarType>()};
  // A GPU's host would have to wait for their number.
  if (hidden.is_cpu() && labels.numel() == hidden.size(0)) {
    const at::Tensor rows = labels.ne(layer.ignored_label).nonzero().squeeze(1);
    hidden = hidden.index_select(0, rows);
    labels = labels.index_select(0, rows);
  }
  stack = {
      linear_cross_entropy(hidden, labels, layer, rows_per_chunk(layer.weight.size(0), hidden.device()))};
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
    if (head->linear->op == "aten::linear") {
      gone.insert(head->linear);
    } else {
      head->linear->op = "aten::t";
      head->linear->arguments = {std::exchange(layer[1], head->linear->outputs[0])};
      graph.types.erase(head->linear->outputs[0].index);
    }
    for (Node* slice : head->slices | std::views::reverse) {
      slice->arguments[0] = std::exchange(layer[0], slice->outputs[0]);
      graph.types.erase(slice->outputs[0].index);
    }
    loss.op = kLinearCrossEntropy;
    loss.module = head->linear->module;
    loss.arguments[0] = layer[0];
    loss.arguments.resize(kLossArguments, Deferred::kSchemaDefault);
    loss.arguments.insert(loss.arguments.end(), {layer[1], layer[2], head->type});
    gone.insert(head->absorbed.begin(), head->absorbed.end());
  }
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    if (!gone.contains(&node)) nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  return graph;
}

std::optional<Graph> with_token_loss(Graph graph, std::int64_t ids) {
  const auto add = [&](std::string op, std::vector<Argument> arguments, const TensorType& type) {
    const Value result = graph.new_value();
    graph.nodes.push_back({std::move(op), std::move(arguments), {result}});
    graph.types[result.index] = type;
    return result;
  };
  const Value logits = graph.outputs.at(0);
  graph.types.try_emplace(logits.index, TensorType{Element::kFloat32, {-1, -1, ids}});
  const Value labels = graph.inputs.emplace_back(graph.new_value());
  const Value rows = add("aten::flatten.using_ints", {logits, std::int64_t{0}, std::int64_t{1}},
                         {Element::kFloat32, {-1, ids}});
  const Value each = add("aten::flatten.using_ints", {labels}, {Element::kInt64, {-1}});
  graph.outputs = {add("aten::cross_entropy_loss",
                       {rows, each, {}, std::int64_t{at::Reduction::Sum}, kNoTarget}, {Element::kFloat32})};
  return HeadFinder(graph).find(graph.nodes.back()) ? std::optional(std::move(graph)) : std::nullopt;
}

BoundOperators labelled_logits() {
  static const c10::FunctionSchema kSchema = torch::jit::parseSchema(
      "lockstep::linear_cross_entropy(Tensor input, Tensor target, Tensor? weight=None, int reduction=2, int "
      "ignore_index=-100, float label_smoothing=0., Tensor? matrix=None, Tensor? bias=None, ScalarType? "
      "dtype=None) -> Tensor");
  return {{kLinearCrossEntropy, {call_linear_cross_entropy, &kSchema}}};
}

}  // namespace lockstep
