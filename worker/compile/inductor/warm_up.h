#pragma once

#include "worker/compile/executable.h"

namespace lockstep::inductor {

// Wraps `inner` so that new shapes first get a warm-up run without side effects. That run finds each block's
// arguments, so all blocks compile in parallel. `graph` is the graph that `inner` was made from.
std::unique_ptr<Executable> with_warm_up(std::unique_ptr<Executable> inner, const Graph& graph,
                                         const CompileOptions& options);

}  // namespace lockstep::inductor
