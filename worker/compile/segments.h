#pragma once

#include <set>

#include "worker/graph/recompute.h"

namespace lockstep {

// The outermost modules of the training graph that match the patterns of --recompute, where "auto" stands for
// the repeated blocks. `prefix` is as in select_names(). Throws bad input for a pattern that takes none.
std::set<std::string> modules_to_recompute(const Model& model, std::vector<std::string> patterns,
                                           const std::string& prefix);

// The nodes of each call of those modules, in order.
std::vector<Segment> calls_of(const Graph& graph, const std::set<std::string>& modules);
// The same, with all that recomputing them needs.
std::vector<Segment> segments_of(const Graph& graph, const BoundOperators& bound,
                                 const std::set<std::string>& modules);

}  // namespace lockstep
