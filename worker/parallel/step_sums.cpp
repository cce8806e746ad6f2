#include "worker/parallel/step_sums.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/sub.h>
#include <c10/util/accumulate.h>

namespace lockstep {
namespace {

Shape part_lengths(const ParameterStore& store, const Slices& slices) {
  const std::int64_t members = store.members();
  return {store.weights().numel(), store.buffers().numel(), store.counters().numel(),
          std::ssize(store.slots()) * members, (2 * members * slices.count) + kControlWords};
}

}  // namespace

// With virtual ranks, each rank adds up an equal part of the whole buffer.
std::int64_t StepSums::length(const ParameterStore& store, const Slices& slices) {
  const std::int64_t unit = slices.are_virtual ? kAlignment * slices.ranks : 1;
  return divide_up(c10::sum_integers(part_lengths(store, slices)), unit) * unit;
}

StepSums StepSums::over(const at::Tensor& flat, const ParameterStore& store, const Slices& slices) {
  const std::int64_t members = store.members();
  const Shape lengths = part_lengths(store, slices);
  const Tensors parts = flat.narrow(0, 0, c10::sum_integers(lengths)).split_with_sizes(lengths);
  const Tensors agreed =
      parts[4].split_with_sizes({members * slices.count, members * slices.count, kControlWords});
  return {.gradients = parts[0],
          .used = parts[3].view({-1, members}),
          .rank_losses = agreed[0].view({-1, members}),
          .rank_squares = agreed[1].view({-1, members}),
          .control = agreed[2],
          .buffer_changes = parts[1],
          .counter_changes = parts[2],
          .agreement = parts[4],
          .flat = flat};
}

// The ranks sum changes rather than values, so that a buffer which no slice changed keeps its bits.
void StepSums::note_changes(const ParameterStore::Flats& before, const ParameterStore::Flats& after,
                            double share) const {
  using enum ParameterStore::Kind;
  at::Tensor changes = buffer_changes;
  at::sub_out(changes, after[kBuffers], before[kBuffers]).mul_(share);
  counter_changes.copy_(after[kCounters] - before[kCounters]).mul_(share);
}

void StepSums::note_outcome(const SliceOutcome& outcome, const at::Tensor& block_squares) const {
  const auto& [slice, losses, share, control_words] = outcome;
  agreement.zero_();
  if (!losses.empty()) rank_losses[slice].copy_(losses.size() == 1 ? losses[0] : at::stack(losses));
  // A finite sum of squares also bounds each element far below where the sum over slices could overflow.
  rank_squares[slice].copy_(block_squares.sum(0));
  control.copy_(control_words);
}

std::vector<Block> gradient_blocks(const ParameterStore& store, std::span<const Slot> slots) {
  const Range whole{0, store.weights().numel()};
  return cut_into_blocks(slots, store.members(), {&whole, 1});
}

std::vector<Block> buffer_change_blocks(const ParameterStore& store) {
  const Range whole{0, store.buffers().numel()};
  std::vector<Block> blocks =
      cut_into_blocks(store.slots(ParameterStore::kBuffers), store.members(), {&whole, 1});
  for (Block& block : blocks) block.offset += store.weights().numel();
  return blocks;
}

}  // namespace lockstep
