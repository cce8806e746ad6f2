#pragma once

#include "worker/core/tensors.h"

// Scaled dot-product attention runs a block of scores at a time. Blocks that the mask hides are skipped,
// which halves the work under a causal mask. The result and the gradients are laid out as [B, T, H, ...] in
// memory, like the linear layers on both sides.
namespace lockstep {

struct Attention {
  // The operands are query [B, H, T, D], key [B, G, S, D] and value [B, G, S, E], where G divides H. One
  // tensor may instead hold all three along its first dimension, and then gets one gradient.
  Tensors operands;
  // The optional mask broadcasts to [B, H, T, S]. It is true for visible keys, or is added to the scores.
  at::Tensor mask;
  double dropout = 0;
  bool causal = false;
  std::optional<double> scale;
};

bool suits_attention(const Attention& attention);
at::Tensor attend(const Attention& attention);

}  // namespace lockstep
