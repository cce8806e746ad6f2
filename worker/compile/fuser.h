#pragma once

#include "worker/compile/passes.h"

namespace lockstep {

// Turns each chain of element-wise operators, which may begin with a normalisation, into one node with a
// bound operator, such as lockstep::batch_norm+add+relu.3. That operator falls back to the chain's original
// nodes for tensors that the kernel does not take, as under mixed precision.
void fuse_chains(BoundGraph& bound, const CompileOptions& options);

}  // namespace lockstep
