#pragma once

#include "worker/core/batch.h"

namespace lockstep {

constexpr std::string_view kAttentionMaskField = "attention_mask";

// Returns whether a host batch's texts are padded only on the right, and have no labels there. A causal
// model's loss is then the same without the mask, since no labelled token sees the padding.
bool has_only_right_padding(const Batch& host);

// Puts `one`, a scalar of the mask's type, in the place of the batch's attention mask.
void drop_attention_mask(Batch& batch, const at::Tensor& one);

}  // namespace lockstep
