#pragma once

#include "worker/core/tensors.h"

// Scaled dot-product attention, a block of scores at a time. Blocks that the mask hides are skipped, which
// halves the work under a causal one. The result and the gradients have their heads inside their tokens, as
// the linear layers on both sides do.
namespace lockstep {

struct Attention {
  // Query [B, H, T, D], key [B, G, S, D] and value [B, G, S, E], where G divides H. Or one tensor that has
  // all three along its first dimension, and so gets one gradient.
  Tensors operands;
  // Undefined, true where a key is seen, or added to the scores. It broadcasts to [B, H, T, S].
  at::Tensor mask;
  double dropout = 0;
  bool causal = false;
  std::optional<double> scale;
};

bool suits_attention(const Attention& attention);
at::Tensor attend(const Attention& attention);

}  // namespace lockstep
