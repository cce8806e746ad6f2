#pragma once

#include "worker/compile/passes.h"

namespace lockstep {

constexpr const char* kMaskUnlessCausal = "lockstep::mask_unless_causal";  // and a number

// An export of Transformers always builds attention's mask, which rules out FlashAttention. A mask that
// follows from sizes alone, or also from an input that is_expanded_one(), is built on the host instead, once
// for each shape. Where it proves to be the plain causal one, attention gets is_causal, and the device builds
// nothing.
void recognise_causal_masks(BoundGraph& bound, const CompileOptions& options);

}  // namespace lockstep
