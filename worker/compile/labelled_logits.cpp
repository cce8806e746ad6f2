#include "worker/compile/labelled_logits.h"

#include <ATen/core/Reduction.h>
#include <fmt/format.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "loader/dataset.h"
#include "worker/graph/aliases.h"
#include "worker/graph/loss_terms.h"
#include "worker/graph/uses.h"
#include "worker/kernels/cross_entropy.h"
#include "worker/kernels/linear_cross_entropy.h"

namespace lockstep {
namespace {

constexpr const char* kLinearCrossEntropyAndHits = "lockstep::linear_cross_entropy_and_hits";
constexpr std::size_t kLossArguments = 6;
constexpr std::size_t kIgnoredArgument = 4;

bool is_summed_cross_entropy(const Node& node) {
  const auto* reduction = node.arguments.size() > 3 ? std::get_if<std::int64_t>(&node.arguments[3]) : nullptr;
  return node.op == "aten::cross_entropy_loss" && reduction != nullptr && *reduction == at::Reduction::Sum;
}

// A Head holds the nodes from a linear layer to the loss's logits.
struct Head {
  Node* linear = nullptr;
  std::vector<Node*> slices;  // These slices, listed last first, can apply to the layer's input instead.
  std::vector<Node*> absorbed;
  Argument type;  // The logits are converted to this type, unless it is None.
  std::vector<Node*> losses;
  std::optional<Value> hits;  // The hits are those of the first loss's labels.
};

class HeadFinder {
 public:
  explicit HeadFinder(Graph& graph) : graph_(graph), aliases_(graph), uses_(graph) {}

  std::optional<Head> find(const Node& loss) const {
    Value value = std::get<Value>(loss.arguments[0]);
    const Shape logits = shape_of(value);
    if (logits.size() != 2 || logits[1] < 0 || shape_of(std::get<Value>(loss.arguments[1])).size() != 1)
      return std::nullopt;
    Head head;
    if (!absorb_readers(loss, head)) return std::nullopt;
    for (const Value scores = value;
         (value == scores || uses_.readers(value).size() == 1) && uses_.producer(value) >= 0;) {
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

  // Returns the only reader of the result of `node` if that reader is an `op`, and null otherwise.
  Node* only_reader(const Node* node, std::string_view op) const {
    if (node == nullptr || uses_.readers(node->outputs.at(0)).size() != 1) return nullptr;
    const std::size_t number = uses_.readers(node->outputs[0])[0];
    return number < graph_.nodes.size() && graph_.nodes[number].op == op ? &graph_.nodes[number] : nullptr;
  }

  // Returns whether `loss` is the first reader of its logits, and the other readers can work in chunks too.
  bool absorb_readers(const Node& loss, Head& head) const {
    const Value scores = std::get<Value>(loss.arguments[0]);
    for (const std::size_t number : uses_.readers(scores)) {
      if (number == graph_.nodes.size()) return false;
      Node& reader = graph_.nodes[number];
      if (is_summed_cross_entropy(reader) && std::ranges::count(reader.inputs(), scores) == 1 &&
          reader.inputs()[0] == scores && reader.inputs()[1] == loss.inputs()[1]) {
        head.losses.push_back(&reader);
      } else if (head.losses.empty() || head.hits || !absorb_hits(reader, loss, head)) {
        return false;
      }
    }
    return head.losses.front() == &loss;
  }

  // Returns whether `argmax` begins the nodes of add_hits() for the labels of `loss`.
  bool absorb_hits(Node& argmax, const Node& loss, Head& head) const {
    if (argmax.op != "aten::argmax" || argmax.arguments.size() != 2 || number_argument(argmax, 1) != 1)
      return false;
    const Value labels = loss.inputs()[1];
    Node* equal = only_reader(&argmax, "aten::eq.Tensor");
    Node* both = only_reader(equal, "aten::logical_and");
    if (both == nullptr || equal->inputs().back() != labels || uses_.producer(both->inputs().back()) < 0)
      return false;
    const Node& counted = graph_.nodes[uses_.producer(both->inputs().back())];
    if (counted.op != "aten::ne.Scalar" || counted.inputs() != std::vector{labels} ||
        number_argument(counted, 1) != number_argument(loss, kIgnoredArgument).value_or(kNoTarget))
      return false;
    head.absorbed.insert(head.absorbed.end(), {&argmax, equal, both});
    head.hits = both->outputs[0];
    return true;
  }

  // A tied head is often written as hidden @ embedding.T.
  bool is_product_with_matrix(const Node& node) const {
    return (node.op == "aten::matmul" || node.op == "aten::mm") && shape_of(node.inputs().at(1)).size() == 2;
  }

  // Adds the node to `head`, and returns whether it keeps each row of logits whole.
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

void call_linear_cross_entropy(bool with_hits, Stack& stack) {
  at::Tensor hidden = stack[0].toTensor().flatten(0, -2);
  const at::Tensor all_labels = stack[1].toTensor();
  at::Tensor labels = all_labels;
  const OutputLayer layer{.weight = stack[6].toTensor(),
                          .bias = tensor_if_any(stack[7]),
                          .class_weights = tensor_if_any(stack[2]),
                          .ignored_label = stack[kIgnoredArgument].toInt(),
                          .label_smoothing = stack[5].toDouble(),
                          .logits_type = stack[8].toOptional<at::ScalarType>()};
  // Only a CPU drops unlabelled rows, since the host would have to wait for a GPU to count them.
  at::Tensor rows;
  if (hidden.is_cpu() && labels.numel() == hidden.size(0)) {
    rows = labels.ne(layer.ignored_label).nonzero().squeeze(1);
    hidden = hidden.index_select(0, rows);
    labels = labels.index_select(0, rows);
  }
  const auto likeliest =
      with_hits ? std::optional(labels.new_empty(labels.sizes(), at::kLong)) : std::nullopt;
  stack = {linear_cross_entropy(hidden, labels, layer, rows_per_chunk(layer.weight.size(0), hidden.device()),
                                likeliest)};
  if (!likeliest) return;
  const at::Tensor hits = likeliest->eq(labels).logical_and_(labels.ne(layer.ignored_label));
  stack.emplace_back(rows.defined() ? hits.new_zeros(all_labels.sizes()).index_copy_(0, rows, hits) : hits);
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
    for (Node* each : head->losses) {
      each->op = kLinearCrossEntropy;
      each->module = head->linear->module;
      each->arguments[0] = layer[0];
      each->arguments.resize(kLossArguments, Deferred::kSchemaDefault);
      each->arguments.insert(each->arguments.end(), {layer[1], layer[2], head->type});
    }
    if (head->hits) {
      loss.op = kLinearCrossEntropyAndHits;
      loss.outputs.push_back(*head->hits);
    }
    gone.insert(head->absorbed.begin(), head->absorbed.end());
  }
  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    if (!gone.contains(&node)) nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  return graph;
}

std::optional<Graph> with_token_loss(Graph graph, std::int64_t ids, bool counts_hits) {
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
  const std::size_t loss = graph.nodes.size() - 1;
  if (counts_hits) {
    const AddNode add_untyped = [&](std::string op, std::vector<Argument> arguments) {
      return graph.nodes.emplace_back(std::move(op), std::move(arguments), std::vector{graph.new_value()})
          .outputs[0];
    };
    graph.outputs.push_back(add_untyped("aten::sum", {add_hits(add_untyped, rows, each, kNoTarget, 1)}));
  }
  return HeadFinder(graph).find(graph.nodes[loss]) ? std::optional(std::move(graph)) : std::nullopt;
}

BoundOperators labelled_logits() {
  const auto schema = [](const char* name, const char* results) {
    return torch::jit::parseSchema(fmt::format(
        "{}(Tensor input, Tensor target, Tensor? weight=None, int reduction=2, int ignore_index=-100, float "
        "label_smoothing=0., Tensor? matrix=None, Tensor? bias=None, ScalarType? dtype=None) -> {}",
        name, results));
  };
  static const c10::FunctionSchema kLoss = schema(kLinearCrossEntropy, "Tensor");
  static const c10::FunctionSchema kLossAndHits = schema(kLinearCrossEntropyAndHits, "(Tensor, Tensor)");
  return {{kLinearCrossEntropy, {std::bind_front(call_linear_cross_entropy, false), &kLoss}},
          {kLinearCrossEntropyAndHits, {std::bind_front(call_linear_cross_entropy, true), &kLossAndHits}}};
}

}  // namespace lockstep
