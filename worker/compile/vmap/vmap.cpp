#include "worker/compile/vmap/vmap.h"

#include <algorithm>

#include "base/log.h"
#include "worker/graph/aliases.h"

namespace lockstep {
namespace {

bool is_view(const Operator& op) {
  return op.schema != nullptr && !op.schema->is_mutable() && op.schema->hasAnyAliasInfo();
}

std::vector<bool> find_own_memory(const Graph& graph, const std::vector<Stacking>& stackings) {
  const Aliases aliases(graph);
  std::vector<bool> needs_copy(graph.value_count);
  std::vector<bool> differs(graph.value_count);  // indexed by root
  for (int i = 0; i < graph.value_count; ++i) differs[i] = stackings[i] != Stacking::kShared;
  // A write affects earlier readers of the same memory, so the loop repeats until nothing changes.
  for (bool changed = true; std::exchange(changed, false);) {
    for (std::size_t i = 0; i < graph.nodes.size(); ++i) {
      const Node& node = graph.nodes[i];
      const auto op = find_operator(node.op);
      const bool inputs_differ =
          std::ranges::any_of(node.inputs(), [&](Value value) { return differs[aliases.root(value).index]; });
      if (node.op.starts_with("aten::sym_") || (!inputs_differ && !(op && draws(node, *op)))) continue;
      for (const Value written : aliases.written_by(i)) {
        changed = changed || !differs[written.index];
        needs_copy[written.index] = differs[written.index] = true;
      }
      for (const Value output : node.outputs) differs[output.index] = true;
    }
  }
  return needs_copy;
}

}  // namespace

Vmap::Vmap(const Graph& graph, std::int64_t members, const std::set<std::string>& shared,
           std::set<std::string> unfused)
    : members_(members),
      first_stackings_(graph.value_count, Stacking::kShared),
      unfused_(std::move(unfused)) {
  for (const auto& [name, value] : graph.tensors) {
    if (!shared.contains(name)) first_stackings_[value.index] = Stacking::kLeading;
  }
  needs_own_memory_ = find_own_memory(graph, first_stackings_);
}

Stacking Vmap::call(const VmapCall& call, bool lacks_rule) {
  const auto& [node, op, stack, stackings, members] = call;
  const auto is_shared = [&call](Value value) { return call.stackings[value.index] == Stacking::kShared; };
  if (std::ranges::all_of(node.inputs(), is_shared) && !draws(node, op)) {
    op.call(stack);
    return Stacking::kShared;
  }
  if (lacks_rule || (unfused_.contains(node.module) && !is_view(op))) return call_by_member(call);
  if (const auto stacking = call_by_rule(call)) return *stacking;
  if (const auto stacking = call_by_functorch(call)) return *stacking;

  const Stacking stacking = call_by_member(call);
  static std::set<std::string> told;
  if (told.insert(node.op).second)
    log::info("{} in '{}' has no fused form, and runs member by member", node.op, node.module);
  without_rule_.insert(&node);
  return stacking;
}

std::vector<Tensors> Vmap::run(const Executor& executor, const Tensors& parameters, Tensors inputs,
                               Stacking given, const NodeObserver& observer) {
  const Graph& graph = executor.graph();
  const auto of_this_run = std::make_shared<std::vector<Stacking>>(first_stackings_);
  std::vector<Stacking>& stackings = *of_this_run;
  const auto copy_for_each = [this](const at::Tensor& tensor) {
    return Stacked{tensor, Stacking::kShared, members_}.leading().clone();
  };
  for (std::size_t i = 0; i < std::min(inputs.size(), graph.inputs.size()); ++i) {
    if (given == Stacking::kShared && !needs_own_memory_[graph.inputs[i].index]) continue;
    if (given == Stacking::kShared) inputs[i] = copy_for_each(inputs[i]);
    stackings[graph.inputs[i].index] = Stacking::kLeading;
  }

  // A recomputation has to try the rules that this run tries, since one that fails may save tensors first.
  const auto interpret = [this, of_this_run, copy_for_each, observer, without_rule = without_rule_](
                             const Node& node, const Operator& op, Stack& stack) {
    Stacking stacking = call({node, op, stack, *of_this_run, members_}, without_rule.contains(&node));
    if (stacking == Stacking::kShared &&
        std::ranges::any_of(node.outputs, [&](Value value) { return needs_own_memory_[value.index]; })) {
      map_results(stack, copy_for_each);
      stacking = Stacking::kLeading;
    }
    const bool is_number = stack.size() == 1 && stack[0].isScalar();
    for (const Value output : node.outputs)
      (*of_this_run)[output.index] = is_number ? Stacking::kShared : stacking;
    observer(node, stack);
  };
  const Tensors outputs = executor.run(parameters, inputs, interpret);

  std::vector<Tensors> by_member(members_);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Tensors parts = Stacked{outputs[i], stackings[graph.outputs[i].index], members_}.leading().unbind();
    for (std::int64_t member = 0; member < members_; ++member) by_member[member].push_back(parts[member]);
  }
  return by_member;
}

}  // namespace lockstep
