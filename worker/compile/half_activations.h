#pragma once

#include "worker/compile/passes.h"

namespace lockstep {

// A graph traced in float32 assumes float32 activations, but under autocast some are in half precision, and
// eager code would have asked for their type. This pass adapts the operators that are strict about types: a
// fill value is clamped to its tensor's range, and a scattered source is cast to its destination's type.
void allow_half_activations(BoundGraph& bound, const CompileOptions& options);

}  // namespace lockstep
