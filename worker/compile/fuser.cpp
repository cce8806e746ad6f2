#include "worker/compile/fuser.h"

#include <ATen/ExpandUtils.h>
#include <fmt/ranges.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <algorithm>

#include "worker/compile/chains.h"
#include "worker/compile/fusible.h"
#include "worker/graph/executor.h"
#include "worker/graph/uses.h"
#include "worker/kernels/fused_chain.h"
#include "worker/kernels/products.h"

namespace lockstep {
namespace {

// A Subgraph is a chain as a separate graph. Its inputs are a normalisation's input and parameters, then what
// the other nodes read, and last the running statistics.
struct Subgraph {
  Subgraph(const Graph& whole, const Chain& chain) {
    std::map<int, Value> renumbered;  // indexed by value in the whole graph
    const auto take_in = [&](std::vector<Value>& list, Value& value) {
      list.push_back(std::exchange(value, graph.inputs.emplace_back(graph.new_value())));
    };
    for (const int number : chain.nodes) {
      if (number == chain.normalisation) normalisation = graph.nodes.size();
      graph.nodes.push_back(whole.nodes[number]);
    }
    const auto argument = [&](std::size_t position) -> Value& {
      return std::get<Value>(graph.nodes[*normalisation].arguments[position]);
    };
    const Normalisation places =
        normalisation ? normalisation_of(graph.nodes[*normalisation]) : Normalisation();
    if (normalisation) take_in(inputs, argument(0));
    for (const std::size_t position : places.parameters) take_in(inputs, argument(position));
    parameters = places.parameters.size();

    for (std::size_t i = 0; Node& node : graph.nodes) {
      if (i++ != normalisation) {
        for_each_tensor_argument(node, [&](Value& value) {
          const auto [known, is_new] = renumbered.try_emplace(value.index, value);
          if (is_new) take_in(inputs, known->second);
          value = known->second;
        });
      }
      node.outputs[0] = renumbered[node.outputs[0].index] = graph.new_value();
    }
    for (const std::size_t position : places.running) take_in(running, argument(position));
    graph.outputs = graph.nodes.back().outputs;
  }

  Graph graph;
  std::optional<std::size_t> normalisation;  // index into graph.nodes
  std::size_t parameters = 0;
  std::vector<Value> inputs;  // `inputs` and `running` are values of the whole graph.
  std::vector<Value> running;
};

std::shared_ptr<const FusedChain> kernel_for(const Subgraph& chain) {
  return std::make_shared<FusedChain>(
      chain.inputs.size(), chain.normalisation.has_value(), [&](const std::vector<Term>& inputs) {
        std::map<int, Term> terms;
        for (std::size_t i = 0; i < inputs.size(); ++i) terms[chain.graph.inputs[i].index] = inputs[i];
        for (const Node& node : chain.graph.nodes) {
          terms[node.outputs[0].index] = formula_of(node, [&](std::size_t position) {
            return terms.at(std::get<Value>(node.arguments[position]).index);
          });
        }
        return terms.at(chain.graph.outputs[0].index);
      });
}

// The fused operator writes to none of its inputs, so its unfused fallback must not either.
Graph with_inputs_kept(Graph graph) {
  for (Node& node : std::exchange(graph.nodes, {})) {
    auto& self = std::get<Value>(node.arguments[0]);
    const std::optional<Fusible> kind = as_fusible(node);
    if (kind && kind->in_place && std::ranges::count(graph.inputs, self) > 0) {
      const Value given = std::exchange(self, graph.new_value());
      graph.nodes.push_back({"aten::clone", {given}, {self}, node.module, node.without_gradient});
    }
    graph.nodes.push_back(std::move(node));
  }
  return graph;
}

class FusedOperator {
 public:
  FusedOperator(Subgraph chain, const CompileOptions& options)
      : chain_(std::move(chain)),
        type_(options.weights.dtype()),
        least_elements_(chain_.normalisation ? options.least_fused_normalisation : 0),
        kernel_(kernel_for(chain_)),
        unfused_(std::make_shared<const Graph>(with_inputs_kept(chain_.graph)), {}, options.weights) {}

  void operator()(Stack& stack) const {
    Tensors inputs = stack[0].toTensorVector();
    const Tensors running = stack[1].toTensorVector();
    at::Tensor result = fused(inputs, running);
    if (!result.defined()) {
      inputs.insert(inputs.end(), running.begin(), running.end());
      result = unfused_.call({inputs.begin(), inputs.end()})[0];
    }
    stack = {result};
  }

 private:
  // Returns an undefined tensor if the kernel does not take these inputs.
  at::Tensor fused(Tensors inputs, const Tensors& running) const {
    const auto has_type = [&](const at::Tensor& tensor) { return tensor.dtype() == type_; };
    if (!has_type(inputs[0]) || !suits_native_kernels(inputs) || !std::ranges::all_of(running, has_type))
      return {};
    if (inputs[0].numel() < least_elements_ || has_small_planes(inputs[0])) return {};
    std::optional<Statistics> statistics = Statistics();
    if (const auto norm = chain_.normalisation)
      statistics = statistics_for(chain_.graph.nodes[*norm], inputs[0],
                                  std::span(inputs).subspan(1, chain_.parameters), running);
    const std::optional<std::size_t> like = whole_input(inputs);
    return statistics && like ? (*kernel_)(inputs, *like, *statistics) : at::Tensor();
  }

  // With channels first, each plane is a row of the sweep, and fusing short rows costs more than it saves.
  bool has_small_planes(const at::Tensor& input) const {
    constexpr std::int64_t kLeastPlane = 1024;
    return least_elements_ > 0 &&
           chain_.graph.nodes[chain_.normalisation.value_or(0)].op == "aten::batch_norm" && input.dim() > 2 &&
           input.stride(1) > 1 && input.stride(1) < kLeastPlane;
  }

  // Returns the first input that has the full broadcast shape, if every node's result has that shape too.
  std::optional<std::size_t> whole_input(const Tensors& inputs) const {
    const auto is_whole = [&](const at::Tensor& one) {
      return std::ranges::all_of(
          inputs, [&](const at::Tensor& other) { return at::is_expandable_to(other.sizes(), one.sizes()); });
    };
    std::vector<bool> whole(chain_.graph.value_count);
    for (std::size_t i = 0; i < inputs.size(); ++i) whole[chain_.graph.inputs[i].index] = is_whole(inputs[i]);
    if (chain_.normalisation && !whole[chain_.graph.inputs[0].index]) return std::nullopt;
    for (const Node& node : chain_.graph.nodes) {
      if (std::ranges::none_of(node.inputs(), [&](Value value) { return whole[value.index]; }))
        return std::nullopt;
      whole[node.outputs[0].index] = true;
    }
    return std::ranges::find_if(inputs, is_whole) - inputs.begin();
  }

  Subgraph chain_;
  caffe2::TypeMeta type_;
  std::int64_t least_elements_;
  std::shared_ptr<const FusedChain> kernel_;
  Executor unfused_;
};

// Returns a name such as "batch_norm+add+relu", with the normalisation first.
std::string name_of(const Subgraph& chain) {
  std::vector<std::string> names;
  for (const Node& node : chain.graph.nodes) {
    std::string name = node.op.substr(0, node.op.find('.')).substr(node.op.rfind(':') + 1);
    if (name.ends_with('_')) name.pop_back();
    names.insert(names.size() == chain.normalisation ? names.begin() : names.end(), name);
  }
  return fmt::format("{}", fmt::join(names, "+"));
}

}  // namespace

void fuse_chains(BoundGraph& bound, const CompileOptions& options) {
  static const c10::FunctionSchema kSchema =
      torch::jit::parseSchema("lockstep::fused(Tensor[] inputs, Tensor[] running_statistics) -> Tensor");
  Graph& graph = bound.graph;
  for (const Chain& chain : find_chains(graph, bound.operators)) {
    Subgraph subgraph(graph, chain);
    Node& last = graph.nodes[chain.nodes.back()];
    const std::string op = fmt::format("lockstep::{}.{}", name_of(subgraph), last.outputs[0].index);
    last.module = graph.nodes[chain.normalisation.value_or(chain.nodes.back())].module;
    last.arguments = {subgraph.inputs, subgraph.running};
    for (const int number : chain.nodes) graph.nodes[number].op.clear();
    last.op = op;

    const bool random = draws_noise(subgraph.graph);
    const auto fused = std::make_shared<const FusedOperator>(std::move(subgraph), options);
    bound.operators[op] = {[fused](Stack& stack) { (*fused)(stack); }, &kSchema, random};
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.op.empty(); });
}

}  // namespace lockstep
