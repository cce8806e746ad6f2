#include "worker/graph/structure.h"

#include <algorithm>
#include <span>
#include <utility>

#include "base/names.h"
#include "base/text.h"
#include "worker/graph/prune.h"

namespace lockstep {
namespace {

bool is_operator(const Node& node, std::string_view patterns) {
  const std::string name = node.op.substr(0, node.op.find('.'));
  return std::ranges::any_of(split(patterns, " "),
                             [&](const std::string& pattern) { return matches(name, "aten::" + pattern); });
}

bool is_convolution(const Node& node) {
  return is_operator(node, "conv[123]d conv_transpose[123]d *convolution");
}

bool is_product(const Node& node) {
  return is_convolution(node) ||
         is_operator(node, "linear matmul *mm einsum lstm* gru* rnn_* *multi_head_attention");
}

bool is_weight(const TensorSpec& spec) {
  return spec.role == TensorSpec::Role::kParameter ||
         (spec.role == TensorSpec::Role::kFrozen && spec.in_state_dict);
}

bool is_matrix(const TensorSpec& spec) {
  return spec.shape.size() > 1 && spec.shape[0] > 1 && count_elements(spec.shape) > spec.shape[0];
}

using Specs = std::set<const TensorSpec*>;

// Returns the weights that each node reads, directly or through weight-only values such as a transpose.
std::vector<Specs> weights_read(const Model& model) {
  const Graph& graph = model.training;
  const std::vector<bool> of_batch = computed_from(graph, graph.inputs);
  std::vector<Specs> by_value(graph.value_count);
  for (const TensorSpec& spec : model.tensors) {
    if (is_weight(spec) && graph.tensors.contains(spec.name))
      by_value[graph.tensors.at(spec.name).index] = {&spec};
  }
  std::vector<Specs> by_node;
  for (const Node& node : graph.nodes) {
    Specs& read = by_node.emplace_back();
    for (const Value input : node.inputs())
      read.insert(by_value[input.index].begin(), by_value[input.index].end());
    for (const Value output : node.outputs) {
      if (!of_batch[output.index]) by_value[output.index] = read;
    }
  }
  return by_node;
}

std::string without_number(const std::string& name) {
  return name.substr(0, name.find_last_not_of("0123456789") + 1);
}

// Groups the modules' full names by their stem, which is the name without its trailing number.
std::map<std::string, std::set<std::string>> modules_by_stem(const std::vector<const TensorSpec*>& weights) {
  std::map<std::string, std::set<std::string>> modules;
  for (const TensorSpec* spec : weights) {
    for (std::size_t dot = spec->name.find('.'); dot != std::string::npos;
         dot = spec->name.find('.', dot + 1))
      modules[without_number(spec->name.substr(0, dot))].insert(spec->name.substr(0, dot));
  }
  return modules;
}

// Returns the child of a Sequential(backbone, head) whose submodules hold most of the tensors, or "".
std::string backbone_among(const std::vector<const TensorSpec*>& weights) {
  std::map<std::string, std::size_t> counts;
  for (const TensorSpec* spec : weights) {
    const std::vector<std::string> parts = split(spec->name, ".");
    if (parts.size() > 2 && without_number(parts[0]).empty() && 2 * ++counts[parts[0]] > weights.size())
      return parts[0];
  }
  return "";
}

// Returns the outermost numbered module around a parameter, or the numbered block within that stage, or "". A
// name such as "gpt2" does not count as numbered, since no sibling differs from it only by the number.
std::string block_around(const std::string& name, const std::map<std::string, std::set<std::string>>& modules,
                         const std::string& backbone) {
  const std::vector<std::string> parts = split(name, ".");
  std::string block;
  std::string path;
  for (const std::string& part : std::span(parts).first(std::max<std::size_t>(parts.size(), 1) - 1)) {
    path += path.empty() ? part : "." + part;
    if (path == backbone) continue;
    const auto alike = modules.find(without_number(path));
    const bool has_siblings =
        path != without_number(path) && alike != modules.end() && alike->second.size() > 1;
    if (without_number(part).empty() || (block.empty() && has_siblings)) {
      block = path;
    } else if (!block.empty() && part != "blocks" && part != "layers") {
      break;
    }
  }
  return block;
}

// Weights that forward never reads come last.
std::vector<const TensorSpec*> weights_in_order_of_use(const Model& model) {
  std::map<int, std::size_t> first_use;
  for (const Node& node : model.training.nodes) {
    for (const Value input : node.inputs()) first_use.emplace(input.index, first_use.size());
  }
  std::vector<const TensorSpec*> weights;
  for (const TensorSpec& spec : model.tensors) {
    if (is_weight(spec)) weights.push_back(&spec);
  }
  std::ranges::stable_sort(weights, {}, [&](const TensorSpec* spec) {
    const auto value = model.training.tensors.find(spec->name);
    const auto use =
        value != model.training.tensors.end() ? first_use.find(value->second.index) : first_use.end();
    return use != first_use.end() ? use->second : first_use.size();
  });
  return weights;
}

}  // namespace

std::set<std::string> hidden_matrices(const Model& model) {
  const Graph& graph = model.training;
  const std::vector<Specs> read = weights_read(model);
  std::vector<bool> reaches_a_layer(graph.value_count);
  std::set<std::string> hidden;
  std::set<std::string> outer;
  for (std::size_t i = graph.nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    const bool goes_on =
        std::ranges::any_of(node.outputs, [&](Value value) { return reaches_a_layer[value.index]; });
    const bool is_layer = is_product(node) && std::ranges::any_of(read[i], [](const TensorSpec* spec) {
                            return spec->shape.size() > 1;
                          });
    for (const Value input : node.inputs())
      reaches_a_layer[input.index] = reaches_a_layer[input.index] || goes_on || is_layer;
    for (const TensorSpec* spec : read[i]) {
      if (is_operator(node, "embedding embedding_bag")) outer.insert(spec->name);
      if (is_layer && goes_on && is_matrix(*spec) && (spec->shape.size() == 2 || is_convolution(node)))
        hidden.insert(spec->name);
    }
  }
  std::erase_if(hidden, [&](const std::string& name) { return outer.contains(name); });
  return hidden;
}

std::vector<std::vector<std::string>> find_layers(const Model& model) {
  const std::vector<const TensorSpec*> weights = weights_in_order_of_use(model);
  const auto modules = modules_by_stem(weights);
  const std::string backbone = backbone_among(weights);
  const auto block_of = [&](const TensorSpec* spec) { return block_around(spec->name, modules, backbone); };
  const bool has_blocks =
      std::ranges::any_of(weights, [&](const TensorSpec* spec) { return !block_of(spec).empty(); });

  std::vector<std::vector<const TensorSpec*>> found;
  std::map<std::string, std::size_t> places;
  for (const TensorSpec* spec : weights) {
    const std::string key = has_blocks ? block_of(spec) : spec->name.substr(0, spec->name.rfind('.'));
    const auto [place, is_new] = places.emplace(key, found.size());
    if (is_new) found.emplace_back();
    if (is_new && !key.empty()) places.erase("");  // What follows this block starts a new layer.
    found[place->second].push_back(spec);
  }

  std::vector<std::vector<std::string>> layers(1);
  bool has_matrix = false;
  for (const auto& layer : found) {
    const bool is_head = has_blocks && &layer == &found.back() && block_of(layer[0]).empty();
    const bool stands_alone =
        is_head || std::ranges::any_of(layer, [](const TensorSpec* spec) { return spec->shape.size() > 1; });
    if (stands_alone && std::exchange(has_matrix, true)) layers.emplace_back();
    std::ranges::transform(layer, std::back_inserter(layers.back()), &TensorSpec::name);
  }
  return layers;
}

// Backward finishes a parameter at the node that first reads it, so its order is the reverse of first use.
// The graph must be as it is before any pass, since that order decides the bits of the gradient norm's sum.
ModelSpec spec_of(const Model& model) {
  std::vector<int> first_use(model.training.value_count, 0);
  int uses = 0;
  for (const Node& node : model.training.nodes) {
    for (const Value value : node.inputs()) {
      if (first_use[value.index] == 0) first_use[value.index] = ++uses;
    }
  }
  std::vector<std::string> order;
  std::ranges::transform(model.tensors, std::back_inserter(order), &TensorSpec::name);
  std::ranges::stable_sort(order, std::greater(), [&](const std::string& name) {
    const auto read = model.training.tensors.find(name);
    return read == model.training.tensors.end() ? 0 : first_use[read->second.index];
  });
  return {model.tensors, order, hidden_matrices(model), find_layers(model)};
}

std::set<std::string> repeated_blocks(const Model& model) {
  const std::vector<const TensorSpec*> weights = weights_in_order_of_use(model);
  const auto modules = modules_by_stem(weights);
  const std::string backbone = backbone_among(weights);
  std::set<std::string> blocks;
  for (const TensorSpec* spec : weights) {
    const std::string block = block_around(spec->name, modules, backbone);
    if (!block.empty() && spec->name.rfind('.') > block.size()) blocks.insert(block);
  }
  return blocks;
}

}  // namespace lockstep
