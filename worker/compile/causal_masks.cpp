#include "worker/compile/causal_masks.h"

#include <ATen/ops/ones.h>
#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <mutex>

#include "worker/graph/aliases.h"
#include "worker/graph/excerpt.h"
#include "worker/graph/executor.h"
#include "worker/graph/prune.h"
#include "worker/graph/uses.h"

namespace lockstep {
namespace {

constexpr std::size_t kMaskArgument = 3;
constexpr std::size_t kIsCausalArgument = 5;

bool is_causal_mask(const at::Tensor& mask) {
  if (mask.dim() < 2 || mask.size(-1) != mask.size(-2) || mask.size(-1) < 2) return false;
  const at::Tensor visible = mask.new_ones({mask.size(-1), mask.size(-1)}, at::kBool).tril_();
  const at::Tensor causal =
      mask.is_floating_point()
          ? mask.new_zeros(visible.sizes())
                .masked_fill_(visible.logical_not(), -std::numeric_limits<double>::infinity())
          : visible;
  return mask.equal(causal.expand_as(mask));
}

// This operator maps sizes and inputs to attention's attn_mask and is_causal.
class MaskUnlessCausal {
 public:
  MaskUnlessCausal(const std::shared_ptr<const Graph>& mask, at::TensorOptions weights,
                   std::vector<bool> counts_rows)
      : counts_rows_(std::move(counts_rows)),
        on_host_(mask, {}, weights.device(at::kCPU)),
        on_device_(mask, {}, weights) {}

  void operator()(Stack& stack) {
    stack = is_causal(stack) ? Stack{c10::IValue(), true} : Stack{on_device_.call(stack)[0], false};
  }

 private:
  bool is_causal(const Stack& stack) {
    // All rows are alike, so one stands for the batch if it is known which sizes are the batch size.
    const bool takes_one_row = !counts_rows_.empty();
    Shape sizes;
    Stack on_host;
    for (std::size_t i = 0; i < stack.size(); ++i) {
      if (stack[i].isTensor()) {
        const at::Tensor& given = stack[i].toTensor();
        if (!is_expanded_one(given)) return false;
        Shape shape = given.sizes().vec();
        if (takes_one_row) shape[0] = 1;
        sizes.insert(sizes.end(), shape.begin(), shape.end());
        on_host.emplace_back(at::ones({}, given.scalar_type()).expand(shape));
      } else {
        on_host.emplace_back(sizes.emplace_back(takes_one_row && counts_rows_[i] ? 1 : stack[i].toInt()));
      }
    }
    const std::scoped_lock lock(mutex_);
    if (!is_causal_.contains(sizes)) is_causal_[sizes] = is_causal_mask(on_host_.call(on_host)[0]);
    return is_causal_[sizes];
  }

  std::vector<bool> counts_rows_;
  Executor on_host_;
  Executor on_device_;
  std::mutex mutex_;  // Virtual ranks call this operator from several threads.
  std::map<Shape, bool> is_causal_;
};

bool is_input(Value value, const Graph& graph) { return std::ranges::count(graph.inputs, value) > 0; }

// Returns whether each of `values` is the batch size. The result is empty if any is a non-input's size.
std::vector<bool> which_count_rows(const std::vector<Value>& values, const Graph& graph, const Uses& uses) {
  std::vector<bool> counts_rows;
  for (const Value value : values) {
    const Node* size = is_input(value, graph) ? nullptr : &graph.nodes[uses.producer(value)];
    if (size != nullptr && !is_input(size->inputs().at(0), graph)) return {};
    counts_rows.push_back(size != nullptr && number_argument(*size, 1) == 0);
  }
  return counts_rows;
}

// Returns, in order, the nodes that compute `mask` from tensor sizes and the graph's inputs. The result is
// empty if the mask depends on anything else.
std::vector<int> makers_of(Value mask, const BoundGraph& bound, const Uses& uses, const Aliases& aliases) {
  std::set<int> found;
  for (std::vector waiting{mask}; !waiting.empty();) {
    const Value value = waiting.back();
    waiting.pop_back();
    const int number = uses.producer(value);
    if (aliases.is_written(value) || (number < 0 && !is_input(value, bound.graph))) return {};
    if (number < 0) continue;
    const Node& node = bound.graph.nodes[number];
    if (node.op == "aten::sym_size.int" || !found.insert(number).second) continue;
    if (bound.operators.contains(node.op) || operator_of(node).random) return {};
    std::ranges::copy(node.inputs(), std::back_inserter(waiting));
  }
  return {found.begin(), found.end()};
}

}  // namespace

void recognise_causal_masks(BoundGraph& bound, const CompileOptions& options) {
  Graph& graph = bound.graph;
  const Uses uses(graph);
  const Aliases aliases(graph, bound.operators);
  std::map<int, Node> deciders;  // indexed by the mask that each replaces
  for (Node& node : graph.nodes) {
    const auto mask = argument_as<Value>(node, kMaskArgument);
    if (node.op != "aten::scaled_dot_product_attention" || !mask ||
        !(is_left_out(node, kIsCausalArgument) || argument_as<bool>(node, kIsCausalArgument) == false))
      continue;
    if (!deciders.contains(mask->index)) {
      const std::vector<int> makers = makers_of(*mask, bound, uses, aliases);
      if (makers.empty()) continue;
      const Excerpt excerpt(graph, makers, {*mask});
      const Node& decider = deciders[mask->index] = {fmt::format("{}.{}", kMaskUnlessCausal, deciders.size()),
                                                     {excerpt.inputs.begin(), excerpt.inputs.end()},
                                                     {graph.new_value(), graph.new_value()},
                                                     graph.nodes[makers.back()].module};
      const auto call =
          std::make_shared<MaskUnlessCausal>(std::make_shared<const Graph>(excerpt.graph), options.weights,
                                             which_count_rows(excerpt.inputs, graph, uses));
      bound.operators[decider.op] = {[call](Stack& stack) { (*call)(stack); }};
      if (graph.types.contains(mask->index)) graph.types[decider.outputs[0].index] = graph.types[mask->index];
    }
    node.arguments.resize(std::max(node.arguments.size(), kIsCausalArgument + 1), Deferred::kSchemaDefault);
    node.arguments[kMaskArgument] = deciders[mask->index].outputs[0];
    node.arguments[kIsCausalArgument] = deciders[mask->index].outputs[1];
  }
  if (deciders.empty()) return;

  for (const Node& node : std::exchange(graph.nodes, {})) {
    graph.nodes.push_back(node);
    for (const Value output : node.outputs) {
      if (deciders.contains(output.index)) graph.nodes.push_back(deciders[output.index]);
    }
  }
  graph = without_dead_nodes(std::move(graph), bound.operators);
}

}  // namespace lockstep
