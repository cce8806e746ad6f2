#pragma once

#include <set>

#include "worker/graph/recompute.h"

namespace lockstep {

// Returns the training graph's outermost modules that match the --recompute patterns, where "auto" means the
// repeated blocks. `prefix` is as in select_names(). Throws bad input for a pattern that matches nothing.
std::set<std::string> modules_to_recompute(const Model& model, std::vector<std::string> patterns,
                                           const std::string& prefix);

// Returns the range of nodes for each call of one of `modules`, in order.
std::vector<Segment> calls_of(const Graph& graph, const std::set<std::string>& modules);
// Returns the segments of calls_of(), with the inputs and flags that recomputation needs.
std::vector<Segment> segments_of(const Graph& graph, const BoundOperators& bound,
                                 const std::set<std::string>& modules);

}  // namespace lockstep
