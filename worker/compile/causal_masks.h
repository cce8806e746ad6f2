#pragma once

#include "worker/compile/passes.h"

namespace lockstep {

constexpr const char* kMaskUnlessCausal = "lockstep::mask_unless_causal";  // Each node appends a number.

// A Transformers export always builds the attention mask, which rules out FlashAttention. This pass builds a
// mask on the host instead, once per shape, if it depends only on sizes and on inputs that satisfy
// is_expanded_one(). If it is the plain causal mask, attention gets is_causal and the device builds nothing.
void recognise_causal_masks(BoundGraph& bound, const CompileOptions& options);

}  // namespace lockstep
