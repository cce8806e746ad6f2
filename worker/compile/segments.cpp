#include "worker/compile/segments.h"

#include <algorithm>

#include "base/names.h"
#include "base/text.h"
#include "worker/graph/aliases.h"
#include "worker/graph/structure.h"

namespace lockstep {
namespace {

// Returns a, a.b and a.b.c for "a.b.c".
std::vector<std::string> with_ancestors(const std::string& module) {
  std::vector<std::string> path;
  for (std::size_t end = 0; end != std::string::npos && !module.empty();) {
    end = module.find('.', end + 1);
    path.push_back(module.substr(0, end));
  }
  return path;
}

// Returns the outermost of `modules` that contains the node, or "" if none does.
std::string outermost_around(const Node& node, const std::set<std::string>& modules) {
  const std::vector<std::string> path = with_ancestors(node.module);
  const auto found =
      std::ranges::find_if(path, [&](const std::string& name) { return modules.contains(name); });
  return found != path.end() ? *found : "";
}

std::set<int> stored_values(const Graph& graph) {
  std::set<int> stored;
  for (const auto& [name, value] : graph.tensors) stored.insert(value.index);
  return stored;
}

// Returns the first of the model's tensors that the node reads, or -1.
int first_tensor_of(const Node& node, const std::set<int>& stored) {
  for (const Value input : node.inputs()) {
    if (stored.contains(input.index)) return input.index;
  }
  return -1;
}

std::vector<Segment::Input> inputs_of(const Segment& segment, const Graph& graph, const Aliases& aliases) {
  const std::set<int> stored = stored_values(graph);
  std::set<int> known;
  std::vector<Segment::Input> inputs;
  for (std::size_t i = segment.begin; i < segment.end; ++i) {
    for (const Value value : graph.nodes[i].inputs()) {
      // A second forward may come before backward, and write to a buffer again.
      const std::int64_t since =
          stored.contains(aliases.root(value).index) ? 0 : static_cast<std::int64_t>(segment.begin);
      if (known.insert(value.index).second) inputs.push_back({value, aliases.last_write(value) >= since});
    }
    for (const Value value : graph.nodes[i].outputs) known.insert(value.index);
  }
  return inputs;
}

// Recomputation copies each input separately, so a write to one would no longer show in its alias.
void refuse_writes_to_shared_inputs(const Segment& segment, const Graph& graph, const Aliases& aliases) {
  for (std::size_t i = segment.begin; i < segment.end; ++i) {
    for (const Value root : aliases.written_by(i)) {
      const auto root_of = [&](const Segment::Input& input) { return aliases.root(input.value).index; };
      if (std::ranges::count(segment.inputs, root.index, root_of) < 2) continue;
      throw bad_input(
          "--recompute: {} in '{}' writes to memory that its module is given twice; leave that module out",
          graph.nodes[i].op, graph.nodes[i].module);
    }
  }
}

}  // namespace

std::set<std::string> modules_to_recompute(const Model& model, std::vector<std::string> patterns,
                                           const std::string& prefix) {
  const auto take = [&](std::string_view word) {
    return std::erase_if(patterns, [&](const std::string& pattern) { return to_lower(pattern) == word; });
  };
  const bool automatic = take("auto") + take("true") > 0;
  take("false");
  std::set<std::string> known;
  for (const Node& node : model.training.nodes)
    std::ranges::copy(with_ancestors(node.module), std::inserter(known, known.end()));
  std::set<std::string> chosen =
      select_names({known.begin(), known.end()}, patterns, "--recompute", "module", prefix);
  if (automatic) chosen.merge(repeated_blocks(model));

  std::set<std::string> outermost;
  for (const Node& node : model.training.nodes) outermost.insert(outermost_around(node, chosen));
  outermost.erase("");
  if (automatic && outermost.empty())
    throw bad_input(
        "--recompute auto: the model has no repeated blocks, such as layers.0; give patterns of its modules");
  return outermost;
}

std::vector<Segment> calls_of(const Graph& graph, const std::set<std::string>& modules) {
  std::vector<Segment> segments;
  const std::set<int> stored = stored_values(graph);
  std::string open;       // This module's segment may still grow.
  int first_tensor = -1;  // The open segment read this tensor first.
  for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
    const Node& node = graph.nodes[i];
    const std::string module = outermost_around(node, modules);
    // An operator that is attributed to a parent module, such as arithmetic on sizes, does not end a call.
    if (module.empty() && (node.module.empty() || open.starts_with(node.module + "."))) continue;
    // A graph does not mark where one call ends and the next begins, but each reads the same tensors.
    const int tensor = first_tensor_of(node, stored);
    const bool begins = std::exchange(open, module) != module || (tensor >= 0 && tensor == first_tensor);
    if (module.empty()) continue;
    if (begins) segments.push_back({i});
    if (begins || first_tensor < 0) first_tensor = tensor;
    segments.back().end = i + 1;
  }
  return segments;
}

std::vector<Segment> segments_of(const Graph& graph, const BoundOperators& bound,
                                 const std::set<std::string>& modules) {
  std::vector<Segment> segments = calls_of(graph, modules);
  const Aliases aliases(graph, bound);
  for (Segment& segment : segments) {
    segment.inputs = inputs_of(segment, graph, aliases);
    refuse_writes_to_shared_inputs(segment, graph, aliases);
    segment.draws = std::any_of(graph.nodes.begin() + segment.begin, graph.nodes.begin() + segment.end,
                                [&](const Node& node) { return draws(node, operator_of(node, bound)); });
  }
  return segments;
}

}  // namespace lockstep
