#pragma once

#include <set>

#include "worker/compile/vmap/call.h"
#include "worker/graph/executor.h"

namespace lockstep {

// Vmap runs one model's graph for all members of an array at once, with one call per operator. The graph is
// unchanged, and each value has a Stacking that says how it holds the members.
class Vmap {
 public:
  // The graph's tensors are [members, ...], apart from those named in `shared`. The modules in `unfused` run
  // member by member.
  Vmap(const Graph& graph, std::int64_t members, const std::set<std::string>& shared,
       std::set<std::string> unfused);

  // Returns each member's outputs. `executor` must hold the same graph. Inputs are shared or [members, ...].
  std::vector<Tensors> run(const Executor& executor, const Tensors& parameters, Tensors inputs,
                           Stacking given, const NodeObserver& observer);

 private:
  Stacking call(const VmapCall& call, bool lacks_rule);

  std::int64_t members_;
  std::vector<Stacking> first_stackings_;
  // This marks the values that start out shared, but that the members later overwrite with different data.
  std::vector<bool> needs_own_memory_;
  std::set<std::string> unfused_;
  std::set<const Node*> without_rule_;
};

}  // namespace lockstep
