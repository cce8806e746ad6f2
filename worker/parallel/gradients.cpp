#include "worker/parallel/gradients.h"

#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

namespace lockstep {
namespace {

// The result is undefined for a single member.
at::Tensor member_of_each(const at::Tensor& flat, const std::vector<Slot>& slots, int members) {
  if (members == 1) return {};
  const at::Tensor owners = at::zeros({flat.numel()}, at::kLong);
  for (const Slot& slot : slots) {
    for (int member = 1; member < members; ++member) slot.view_in(owners, member).fill_(member);
  }
  return owners.to(flat.device());
}

StepSums new_sums(const ParameterStore& store, const Rank& rank, const Slices& slices) {
  return StepSums::over(flat_zeros(rank, StepSums::length(store, slices), store.weights().scalar_type()),
                        store, slices);
}

}  // namespace

Gradients::Gradients(const ParameterStore& store, const Rank& rank, const BucketSettings& settings)
    : store_(store),
      buckets_(store, rank, settings),
      sums_(new_sums(store, rank, {rank.peers, settings.virtual_ranks})),
      buffer_members_(
          member_of_each(store.buffers(), store.slots(ParameterStore::kBuffers), store.members())),
      counter_members_(
          member_of_each(store.counters(), store.slots(ParameterStore::kCounters), store.members())) {
  for (const auto kind : kChangedByForward) before_[kind] = store.flats()[kind].clone();
}

void Gradients::begin() {
  in_update_ = true;
  for (const auto kind : kChangedByForward) before_[kind].copy_(store_.flats()[kind]);
}

void Gradients::commit_buffers(const at::Tensor& apply) {
  const auto spread = [&](const at::Tensor& members) {
    return members.defined() ? apply.index_select(0, members) : apply;
  };
  in_update_ = false;
  at::Tensor buffers = store_.buffers();
  at::Tensor counters = store_.counters();
  const at::Tensor& buffers_before = before_[ParameterStore::kBuffers];
  const at::Tensor& counters_before = before_[ParameterStore::kCounters];
  at::where_out(buffers, spread(buffer_members_), buffers_before + sums_.buffer_changes, buffers_before);
  at::where_out(counters, spread(counter_members_),
                counters_before + sums_.counter_changes.round().to(at::kLong), counters_before);
}

void Gradients::roll_back_buffers() {
  if (!std::exchange(in_update_, false)) return;
  for (const auto kind : kChangedByForward) store_.flats()[kind].copy_(before_[kind]);
}

}  // namespace lockstep
