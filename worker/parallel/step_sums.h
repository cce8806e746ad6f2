#pragma once

#include "worker/parallel/parameter_store.h"
#include "worker/rank/slices.h"

namespace lockstep {

// All that a step adds up over the slices of its global batch, as views of one flat buffer. What the ranks
// must agree on rides behind the gradients, so a step needs no other collective:
//
//   | gradients, like the weights | buffer changes | counter changes | used | losses | squares | control |
//
// Members are the last dimension.
struct StepSums {
  at::Tensor gradients;     // if sharded, only in this rank's own ranges
  at::Tensor used;          // per parameter: the slices that gave it a gradient
  at::Tensor rank_losses;   // per slice
  at::Tensor rank_squares;  // per slice: not finite when its gradients or buffers were not
  at::Tensor control;       // per ControlWord
  at::Tensor buffer_changes;
  at::Tensor counter_changes;
  at::Tensor agreement;  // from the losses to the control words
  at::Tensor flat;

  static std::int64_t length(const ParameterStore& store, const Slices& slices);
  static StepSums over(const at::Tensor& flat, const ParameterStore& store, const Slices& slices);

  // One slice's part. `share` is its fraction of the samples.
  void note_changes(const ParameterStore::Flats& before, const ParameterStore::Flats& after,
                    double share) const;
  // `losses` are its parts of the members' means, if it has any. `block_squares` is [blocks, members].
  void note_outcome(std::int64_t slice, const Tensors& losses, const at::Tensor& block_squares,
                    const at::Tensor& control_words) const;
};

// Blocks that cover the gradients of `slots`, or the buffer changes, in such a buffer.
std::vector<Block> gradient_blocks(const ParameterStore& store, std::span<const Slot> slots);
std::vector<Block> buffer_change_blocks(const ParameterStore& store);

}  // namespace lockstep
