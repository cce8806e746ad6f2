#pragma once

#include "worker/compile/executable.h"

namespace lockstep::inductor {

// Before `inner` first gets some shapes, runs it once without any effect, to learn what each of its blocks is
// given. So they are all compiled side by side. `graph` is the one that `inner` was made from.
std::unique_ptr<Executable> with_warm_up(std::unique_ptr<Executable> inner, const Graph& graph,
                                         const CompileOptions& options);

}  // namespace lockstep::inductor
