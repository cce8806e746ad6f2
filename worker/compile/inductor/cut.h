#pragma once

#include "worker/compile/passes.h"

namespace lockstep::inductor {

// Replaces each call of a repeated block, and each stretch between those, with one operator that runs
// generated code. A node that can't be compiled stays, and cuts its stretch in two.
void cut_into_blocks(BoundGraph& bound, const CompileOptions& options);

// Returns whether any dimension of the graph's inputs may vary, other than the batch dimension.
bool takes_varying_shapes(const Graph& graph);

}  // namespace lockstep::inductor
