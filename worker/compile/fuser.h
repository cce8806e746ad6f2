#pragma once

#include "worker/compile/passes.h"

namespace lockstep {

// The pass: each chain of element-wise operators, with the normalisation that it may begin with, becomes one
// node and a bound operator, such as lockstep::batch_norm+add+relu.3. For tensors that the kernel does not
// take, as under mixed precision, that operator runs the chain's own nodes.
void fuse_chains(BoundGraph& bound, const CompileOptions& options);

}  // namespace lockstep
