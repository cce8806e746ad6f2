#include "worker/graph/loss_terms.h"

#include <ATen/core/Reduction.h>

#include <algorithm>
#include <array>
#include <ranges>
#include <span>

#include "loader/dataset.h"
#include "worker/graph/operators.h"
#include "worker/graph/prune.h"

namespace lockstep {
namespace {

// The cross-entropy and NLL schemas share these argument positions.
enum LossArgument : std::uint8_t { kScores, kLabels, kWeight, kReduction, kIgnored, kSmoothing };

// This limit bounds the recursion. An expression beyond it stays one term, which may hide others.
constexpr std::size_t kMostScalars = 2048;

constexpr std::array kLabelLosses{"aten::cross_entropy_loss", "aten::nll_loss_nd", "aten::nll_loss",
                                  "aten::nll_loss2d"};
// On a scalar, each of these operators is linear in its first argument.
constexpr std::array kLinear{"neg",        "to",   "_to_copy", "type_as", "clone",   "alias",
                             "contiguous", "mean", "sum",      "squeeze", "reshape", "view"};

constexpr std::array kKeepValues{"to",      "_to_copy", "clone", "alias",  "contiguous",
                                 "squeeze", "reshape",  "view",  "flatten"};

struct Term {
  TermKind kind;
  Value value;
  Value count;
  const Node* loss = nullptr;  // `loss` is null unless the term is a cross-entropy or an NLL.
  Value summed;                // `summed` is the summed loss, before any factor is applied.
};
using Terms = std::vector<Term>;

// Returns the operator's bare name, such as "add" for "aten::add_.Tensor".
std::string_view bare_name(const Node& node) {
  std::string_view name = std::string_view(node.op).substr(node.op.find("::") + 2);
  name = name.substr(0, name.find('.'));
  return name.substr(0, name.find_last_not_of('_') + 1);
}

void make_out_of_place(Node& node) {
  const std::size_t end = std::min(node.op.find('.'), node.op.size());
  if (node.op[end - 1] == '_') node.op.erase(end - 1, 1);
}

Argument argument_or(const Node& node, std::size_t position, const Argument& fallback) {
  const auto* deferred =
      position < node.arguments.size() ? std::get_if<Deferred>(&node.arguments[position]) : nullptr;
  const bool absent =
      position >= node.arguments.size() || (deferred != nullptr && *deferred == Deferred::kSchemaDefault);
  return absent ? fallback : node.arguments[position];
}

bool is_number(const Argument& argument, std::int64_t wanted) {
  const auto* whole = std::get_if<std::int64_t>(&argument);
  const auto* real = std::get_if<double>(&argument);
  return (whole != nullptr && *whole == wanted) || (real != nullptr && *real == static_cast<double>(wanted));
}

bool reduces_by(const Node& node, std::size_t position, std::int64_t reduction) {
  return is_number(argument_or(node, position, std::int64_t{at::Reduction::Mean}), reduction);
}

bool is_mean_over_labels(const Graph& graph, const Node& node) {
  if (std::ranges::count(kLabelLosses, node.op) == 0 || !reduces_by(node, kReduction, at::Reduction::Mean))
    return false;
  const auto* labels = std::get_if<Value>(&node.arguments.at(kLabels));
  const auto type = labels != nullptr ? graph.types.find(labels->index) : graph.types.end();
  return type != graph.types.end() && !is_floating(type->second.type);
}

bool hides_a_term(const SplitLoss& loss) {
  std::vector<Value> means;
  for (const Node& node : loss.graph.nodes) {
    if (is_mean_over_labels(loss.graph, node)) means.push_back(node.outputs.at(0));
  }
  const std::vector<bool> of_a_mean = computed_from(loss.graph, means);
  return std::ranges::any_of(std::span(loss.graph.outputs).first(loss.terms.size()),
                             [&](Value term) { return of_a_mean[term.index]; });
}

// A Splitter adds the nodes that compute each term, and leaves the original nodes for pruning.
class Splitter {
 public:
  explicit Splitter(Graph graph)
      : graph_(std::move(graph)),
        of_batch_(computed_from(graph_, graph_.inputs)),
        added_(graph_.nodes.size()) {
    for (Node& node : graph_.nodes) {
      for (const Value output : node.outputs) producers_[output.index] = &node;
    }
  }

  Terms split(Value value) {
    if (const auto known = splits_.find(value.index); known != splits_.end()) return known->second;
    const auto producer = producers_.find(value.index);
    const bool opens = producer != producers_.end() && is_scalar(value) && ++opened_ <= kMostScalars;
    Terms terms = opens ? split(*producer->second) : Terms();
    if (std::ranges::count(terms, TermKind::kSumOverCount, &Term::kind) > 0 && terms.size() <= kMostScalars) {
      make_out_of_place(*producer->second);  // Otherwise `loss += ...` would overwrite a term.
    } else {
      terms = {{of_batch_[value.index] ? TermKind::kMeanOverSamples : TermKind::kConstant, value}};
    }
    return splits_[value.index] = terms;
  }

  Terms split_ratio(Value value) const {
    const auto producer = producers_.find(value.index);
    if (producer == producers_.end() || producer->second->op != "aten::div.Tensor" ||
        producer->second->inputs().size() != 2)
      throw bad_input("the model's loss is not the sum over a count that its archive says");
    const std::vector<Value> operands = producer->second->inputs();
    return {{TermKind::kSumOverCount, operands[0], operands[1]}};
  }

  std::vector<Value> scores_of(const Term& term) {
    const Node& loss = *term.loss;
    const Argument ignored = argument_or(loss, kIgnored, kNoTarget);
    const Argument& labels = loss.arguments[kLabels];
    const bool is_plain =
        values_in(argument_or(loss, kWeight, {})).empty() && is_number(argument_or(loss, kSmoothing, 0.0), 0);
    const Value plain =
        is_plain ? term.summed
                 : add(loss, loss.op,
                       {loss.arguments[kScores], labels, {}, std::int64_t{at::Reduction::Sum}, ignored});
    const Value counted = add(loss, "aten::ne.Scalar", {labels, ignored});
    const Value right = add_hits(std::bind_front(&Splitter::add, this, std::cref(loss)),
                                 loss.arguments[kScores], labels, ignored, rank_of(labels) > 0 ? 1 : 0);
    return {plain, add(loss, "aten::sum", {right}), add(loss, "aten::sum", {counted})};
  }

  std::size_t rank_of(const Argument& tensor) const {
    return graph_.types.at(std::get<Value>(tensor).index).shape.size();
  }

  Graph finish(std::vector<Value> outputs) && {
    std::vector<Node> nodes;
    for (std::size_t i = 0; i < added_.size(); ++i) {
      std::ranges::move(added_[i], std::back_inserter(nodes));
      nodes.push_back(std::move(graph_.nodes[i]));
    }
    graph_.nodes = std::move(nodes);
    graph_.outputs = std::move(outputs);
    return without_dead_nodes(std::move(graph_));
  }

 private:
  // Inserts a node just before `beside`, so that both see the same values of their arguments.
  Value add(const Node& beside, std::string op, std::vector<Argument> arguments) {
    Node node = beside;
    node.op = std::move(op);
    node.arguments = std::move(arguments);
    node.outputs = {graph_.new_value()};
    make_out_of_place(node);
    return added_[&beside - graph_.nodes.data()].emplace_back(std::move(node)).outputs[0];
  }

  bool is_scalar(Value value) const {
    const auto type = graph_.types.find(value.index);
    return type != graph_.types.end() && type->second.shape.empty();
  }

  bool is_factor(const Argument& argument) const {
    return std::ranges::none_of(values_in(argument), [this](Value value) { return of_batch_[value.index]; });
  }

  Terms split(const Node& node) {
    if (is_mean_over_labels(graph_, node)) return {of_labels(node)};
    const std::string_view name = bare_name(node);
    if (name == "add" || name == "sub") return of_sum(node, name == "sub");
    if ((name == "mul" || name == "div") && node.arguments.size() == 2) {
      if (is_factor(node.arguments[1])) return through(node, 0);
      return name == "mul" && is_factor(node.arguments[0]) ? through(node, 1) : Terms();
    }
    if (name == "sum" || name == "mean") {
      if (Terms terms = of_stack(node, name == "mean"); !terms.empty()) return terms;
    }
    return std::ranges::count(kLinear, name) > 0 ? through(node, 0) : Terms();
  }

  Term of_labels(const Node& loss) {
    std::vector<Argument> summed = loss.arguments;
    summed.resize(std::max<std::size_t>(summed.size(), kReduction + 1), Deferred::kSchemaDefault);
    summed[kReduction] = std::int64_t{at::Reduction::Sum};
    const Argument& labels = loss.arguments[kLabels];
    Value counted = add(loss, "aten::ne.Scalar", {labels, argument_or(loss, kIgnored, kNoTarget)});
    if (std::holds_alternative<Value>(summed[kWeight])) {
      const Value classes =
          add(loss, "aten::to.dtype",
              {add(loss, "aten::mul.Tensor", {labels, counted}), std::int64_t{static_cast<int>(at::kLong)}});
      counted = add(loss, "aten::mul.Tensor", {add(loss, "aten::take", {summed[kWeight], classes}), counted});
    }
    const Value sum = add(loss, loss.op, summed);
    return {TermKind::kSumOverCount, sum, add(loss, "aten::sum", {counted}), &loss, sum};
  }

  // Splits one argument into terms, and applies the node to each term.
  Terms through(const Node& node, std::size_t position) {
    const auto* operand = std::get_if<Value>(&node.arguments.at(position));
    Terms terms = operand != nullptr ? split(*operand) : Terms();
    std::vector<Argument> arguments = node.arguments;
    for (Term& term : terms) {
      arguments[position] = term.value;
      term.value = add(node, node.op, arguments);
    }
    return terms;
  }

  Terms of_addend(const Node& node, const Argument& addend) {
    if (const auto* value = std::get_if<Value>(&addend))
      return is_scalar(*value) ? split(*value) : Terms{{TermKind::kMeanOverSamples, number(node, addend)}};
    return is_number(addend, 0) ? Terms() : Terms{{TermKind::kConstant, number(node, addend)}};
  }

  Value number(const Node& beside, const Argument& value) {
    return add(beside, "aten::scalar_tensor", {value, Deferred::kWeightType, {}, Deferred::kDevice});
  }

  Terms of_sum(const Node& node, bool subtracts) {
    Terms terms = of_addend(node, node.arguments.at(0));
    const Argument alpha = argument_or(node, 2, std::int64_t{1});
    for (Term term : of_addend(node, node.arguments.at(1))) {
      if (!is_number(alpha, 1)) term.value = add(node, "aten::mul.Scalar", {term.value, alpha});
      if (subtracts) term.value = add(node, "aten::neg", {term.value});
      terms.push_back(term);
    }
    return terms;
  }

  // Splits torch.stack(losses).sum() or .mean().
  Terms of_stack(const Node& node, bool averages) {
    const auto* stacked = std::get_if<Value>(&node.arguments.at(0));
    const auto producer = stacked != nullptr ? producers_.find(stacked->index) : producers_.end();
    if (producer == producers_.end() || producer->second->op != "aten::stack") return {};
    const std::vector<Value> parts = producer->second->inputs();
    if (!std::ranges::all_of(parts, [this](Value part) { return is_scalar(part); })) return {};
    Terms terms;
    for (const Value part : parts) {
      for (Term term : split(part)) {
        if (averages) term.value = add(node, "aten::div.Scalar", {term.value, std::ssize(parts)});
        terms.push_back(term);
      }
    }
    return terms;
  }

  Graph graph_;
  std::vector<bool> of_batch_;
  std::vector<std::vector<Node>> added_;  // indexed by the node that they precede
  std::map<int, Node*> producers_;
  std::map<int, Terms> splits_;
  std::size_t opened_ = 0;
};

}  // namespace

std::size_t SplitLoss::counts() const { return std::ranges::count(terms, TermKind::kSumOverCount); }

Value add_hits(const AddNode& add, const Argument& scores, const Argument& labels, const Argument& ignored,
               std::int64_t dim) {
  const Value is_likeliest = add("aten::eq.Tensor", {add("aten::argmax", {scores, dim}), labels});
  return add("aten::logical_and", {is_likeliest, add("aten::ne.Scalar", {labels, ignored})});
}

SplitLoss split_loss(Graph graph, LossForm form, LossExtras extras) {
  const std::vector<Value> given = graph.outputs;
  Splitter splitter(std::move(graph));
  const Terms terms = form == LossForm::kSum     ? Terms{{TermKind::kSum, given.at(0)}}
                      : form == LossForm::kRatio ? splitter.split_ratio(given.at(0))
                                                 : splitter.split(given.at(0));

  SplitLoss loss;
  std::vector<Value> outputs;
  std::vector<const Term*> counted;
  for (const Term& term : terms) {
    loss.terms.push_back(term.kind);
    outputs.push_back(term.value);
    if (term.kind == TermKind::kSumOverCount) counted.push_back(&term);
  }
  for (const Term* term : counted) outputs.push_back(term->count);
  loss.has_scores = extras.scores && counted.size() == 1 && counted[0]->loss != nullptr;
  if (loss.has_scores) {
    std::ranges::copy(splitter.scores_of(*counted[0]), std::back_inserter(outputs));
    loss.scores_tokens = splitter.rank_of(counted[0]->loss->arguments[kLabels]) <= 2;
  }
  if (extras.prediction && given.size() > 1) outputs.push_back(given[1]);
  loss.graph = std::move(splitter).finish(outputs);
  loss.hides_a_term = hides_a_term(loss);
  return loss;
}

Graph counting_graph(const SplitLoss& loss) {
  Graph graph = loss.graph;
  const auto first = loss.graph.outputs.begin() + std::ssize(loss.terms);
  graph.outputs.assign(first, first + static_cast<std::ptrdiff_t>(loss.counts()));
  Graph counting = pruned(graph);
  if (draws_noise(counting)) {
    counting = pruned(
        graph, [&](std::size_t node) { return draws(graph.nodes[node], operator_of(graph.nodes[node])); });
  }
  return without_side_effects(std::move(counting));
}

std::optional<Logits> logits_of_plain_loss(Graph graph) {
  // source_of() traces a value back through the operators that only reshape or convert it.
  const auto source_of = [&](Value value) {
    const Node* found = nullptr;
    for (const Node& node : std::views::reverse(graph.nodes)) {
      if (node.outputs.empty() || node.outputs[0].index != value.index) continue;
      found = &node;
      if (std::ranges::count(kKeepValues, bare_name(node)) == 0) break;
      value = node.inputs().at(0);
      found = nullptr;
    }
    return std::pair(value, found);
  };
  const Node* loss = source_of(graph.outputs.at(0)).second;
  if (loss == nullptr || loss->op != "aten::cross_entropy_loss" || !is_mean_over_labels(graph, *loss) ||
      !values_in(argument_or(*loss, kWeight, {})).empty() ||
      !is_number(argument_or(*loss, kIgnored, kNoTarget), kNoTarget) ||
      source_of(std::get<Value>(loss->arguments[kLabels])).first.index != graph.inputs.back().index)
    return std::nullopt;
  const Value logits = std::get<Value>(loss->arguments[kScores]);
  if (computed_from(graph, {graph.inputs.back()})[logits.index]) return std::nullopt;
  const Argument smoothing = argument_or(*loss, kSmoothing, 0.0);
  graph.outputs = {logits};
  return Logits{without_dead_nodes(std::move(graph)),
                std::holds_alternative<double>(smoothing) ? std::get<double>(smoothing) : 0};
}

}  // namespace lockstep
