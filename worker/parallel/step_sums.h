#pragma once

#include "worker/parallel/parameter_store.h"
#include "worker/rank/slices.h"

namespace lockstep {

// A SliceOutcome is what a slice adds to a step, besides its gradients.
struct SliceOutcome {
  std::int64_t number;  // Slices are numbered over all ranks.
  Tensors losses;       // These are the slice's parts of the members' mean losses. An empty slice has none.
  double share;         // The slice has this fraction of the global batch's samples.
  at::Tensor control;   // These are the rank's ControlWords.
};

// StepSums are all that a step adds up over the slices of its global batch, as views of one flat buffer. What
// the ranks must agree on rides behind the gradients, so a step needs no other collective:
//
//   | gradients, like the weights | buffer changes | counter changes | used | losses | squares | control |
//
// Members are the last dimension.
struct StepSums {
  at::Tensor gradients;     // If the update is sharded, only this rank's ranges are summed.
  at::Tensor used;          // This counts, for each parameter, the slices that gave it a gradient.
  at::Tensor rank_losses;   // [slices, members]
  at::Tensor rank_squares;  // [slices, members]; not finite if a gradient or buffer was not
  at::Tensor control;       // indexed by ControlWord
  at::Tensor buffer_changes;
  at::Tensor counter_changes;
  at::Tensor agreement;  // This view spans the losses, the squares and the control words.
  at::Tensor flat;

  static std::int64_t length(const ParameterStore& store, const Slices& slices);
  static StepSums over(const at::Tensor& flat, const ParameterStore& store, const Slices& slices);

  // Writes how one slice has changed the buffers, weighted by its `share` of the samples.
  void note_changes(const ParameterStore::Flats& before, const ParameterStore::Flats& after,
                    double share) const;
  // Writes the rest of one slice's part. `block_squares` is [blocks, members].
  void note_outcome(const SliceOutcome& outcome, const at::Tensor& block_squares) const;
};

// These two return blocks that cover the gradients of `slots`, or the buffer changes, in the flat buffer.
std::vector<Block> gradient_blocks(const ParameterStore& store, std::span<const Slot> slots);
std::vector<Block> buffer_change_blocks(const ParameterStore& store);

}  // namespace lockstep
