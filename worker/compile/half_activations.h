#pragma once

#include "worker/compile/passes.h"

namespace lockstep {

// A graph that was traced in float32 takes every activation for one. Under autocast, some have 16 bits, where
// the model itself would have asked for their type. This makes the operators that insist on a type adapt: a
// fill value is clamped to its tensor's range, and what is scattered into a tensor takes that one's type.
void allow_half_activations(BoundGraph& bound, const CompileOptions& options);

}  // namespace lockstep
