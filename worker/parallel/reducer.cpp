#include "worker/parallel/reducer.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

namespace lockstep {
namespace {

class GradientHook : public torch::autograd::PostAccumulateGradHook {
 public:
  explicit GradientHook(std::function<void(at::Tensor&)> action) : action_(std::move(action)) {}
  void operator()(const at::Tensor& parameter) override { action_(parameter.mutable_grad()); }

 private:
  std::function<void(at::Tensor&)> action_;
};

// Undefined for a solo run.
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

GradientReducer::GradientReducer(const ParameterStore& store, const Rank& rank,
                                 const ReducerSettings& settings)
    : store_(store),
      rank_(rank),
      overlap_(settings.overlap),
      buckets_(store, rank, settings.buckets),
      sums_(new_sums(store, rank, {rank.peers, settings.buckets.virtual_ranks})),
      views_(store, sums_),
      buffer_members_(
          member_of_each(store.buffers(), store.slots(ParameterStore::kBuffers), store.members())),
      counter_members_(
          member_of_each(store.counters(), store.slots(ParameterStore::kCounters), store.members())),
      blocks_(plan_measurements(), rank.device.where()),
      block_squares_(
          store.weights().new_zeros({first_block_.back() / store.members(), store.members()}, at::kDouble)),
      pending_(buckets_.size()) {
  for (const auto kind : kChangedByForward) before_[kind] = store.flats()[kind].clone();

  for (std::size_t b = 0, leaf = 0; b < buckets_.size(); ++b) {
    for (std::size_t slot = buckets_[b].first_slot; slot < buckets_[b].end_slot; ++slot) {
      for (const auto& [parameter, chunk] : store.leaves(slot)) {
        torch::autograd::impl::set_post_acc_grad_hooks(
            parameter, std::make_unique<GradientHook>(
                           [this, b, leaf](at::Tensor& gradient) { on_gradient(b, leaf, gradient); }));
        ++leaf;
      }
    }
  }
}

std::vector<Block> GradientReducer::plan_measurements() {
  std::vector<Block> blocks;
  const auto add = [&](const std::vector<Block>& more) {
    first_block_.push_back(std::ssize(blocks));
    blocks.insert(blocks.end(), more.begin(), more.end());
  };
  for (std::size_t b = 0; b < buckets_.size(); ++b)
    add(gradient_blocks(
        store_, std::span(store_.slots()).first(buckets_[b].end_slot).subspan(buckets_[b].first_slot)));
  add(buffer_change_blocks(store_));
  first_block_.push_back(std::ssize(blocks));
  return blocks;
}

void GradientReducer::begin() {
  for (std::size_t slot = 0; slot < store_.slots().size(); ++slot) {
    for (const ParameterStore::Leaf& leaf : store_.leaves(slot)) leaf.parameter.mutable_grad().reset();
  }
  for (std::size_t b = 0; b < buckets_.size(); ++b)
    pending_[b] = (buckets_[b].end_slot - buckets_[b].first_slot) * store_.vmap_chunks();
  views_.reset();
  next_bucket_ = 0;
  in_step_ = true;
  for (const auto kind : kChangedByForward) before_[kind].copy_(store_.flats()[kind]);
}

void GradientReducer::backward(const at::Tensor& loss, bool last) {
  sending_ = last && overlap_;
  accumulating_ = !last || sums_.flat.is_cpu();
  const GradientBuffers in_flat_buffer = views_.lend_to_kernels();
  if (loss.requires_grad()) loss.backward();
  sending_ = accumulating_ = false;  // another learner's backward may pass through these weights
}

// Buckets go out by index, not as they fill, so that all ranks issue them in one order.
void GradientReducer::on_gradient(std::size_t bucket, std::size_t leaf, at::Tensor& gradient) {
  rank_.activity.heartbeat().beat();
  // In the flat buffer, or autograd would hold a second set of gradients.
  if (accumulating_) views_.accumulate(leaf, std::exchange(gradient, {}));
  if (!sending_) return;
  --pending_[bucket];
  for (; next_bucket_ + 1 < buckets_.size() && pending_[next_bucket_] == 0; ++next_bucket_) {
    pack(next_bucket_);
    send(next_bucket_);
  }
}

// On a GPU, autograd keeps the last backward's gradients until here, where one kernel copies them all.
void GradientReducer::pack(std::size_t bucket) {
  const c10::AutoGradMode no_grad(false);
  Tensors to;
  Tensors from;
  std::size_t leaf = buckets_[bucket].first_slot * store_.vmap_chunks();
  for (std::size_t slot = buckets_[bucket].first_slot; slot < buckets_[bucket].end_slot; ++slot) {
    for (const auto& [parameter, chunk] : store_.leaves(slot)) {
      if (at::Tensor gradient = std::exchange(parameter.mutable_grad(), {}); views_.has_begun(leaf)) {
        views_.accumulate(leaf, gradient);
      } else if (gradient.defined()) {
        to.push_back(views_[leaf]);
        from.push_back(std::move(gradient));
      } else {
        views_.mark_unused(leaf);
      }
      ++leaf;
    }
  }
  if (!to.empty()) at::_foreach_copy_(to, from);
  measure(bucket);
}

void GradientReducer::send(std::size_t bucket) {
  const auto [begin, size] = buckets_[bucket].span;
  const bool last = bucket + 1 == buckets_.size();
  const auto part = [this](std::int64_t from, std::int64_t to) {
    return buffer_of(sums_.flat.slice(0, from, to));
  };
  if (!buckets_.sharded()) {
    rank_.peers.all_reduce(part(begin, last ? sums_.flat.numel() : begin + size), rank_.device.stream());
    return;
  }
  rank_.peers.reduce_scatter(part(begin, begin + size), rank_.device.stream());
  if (last) rank_.peers.all_reduce(part(begin + size, sums_.flat.numel()), rank_.device.stream());
}

void GradientReducer::finish(const Tensors& losses, double share, const at::Tensor& control) {
  for (; next_bucket_ + 1 < buckets_.size(); ++next_bucket_) {
    pack(next_bucket_);
    send(next_bucket_);
  }
  pack(next_bucket_);

  sums_.note_changes(before_, store_.flats(), share);
  measure(buckets_.size());
  sums_.note_outcome(rank_.peers.rank(), losses, block_squares_, control);

  rank_.activity.enter(Phase::kCollectives);
  send(next_bucket_);
  rank_.peers.wait(rank_.device.stream());
}

void GradientReducer::commit_buffers(const at::Tensor& apply) {
  const auto spread = [&](const at::Tensor& members) {
    return members.defined() ? apply.index_select(0, members) : apply;
  };
  in_step_ = false;
  at::Tensor buffers = store_.buffers();
  at::Tensor counters = store_.counters();
  const at::Tensor& buffers_before = before_[ParameterStore::kBuffers];
  const at::Tensor& counters_before = before_[ParameterStore::kCounters];
  at::where_out(buffers, spread(buffer_members_), buffers_before + sums_.buffer_changes, buffers_before);
  at::where_out(counters, spread(counter_members_),
                counters_before + sums_.counter_changes.round().to(at::kLong), counters_before);
}

void GradientReducer::abandon() {
  if (!std::exchange(in_step_, false)) return;
  accumulating_ = false;
  for (const auto kind : kChangedByForward) store_.flats()[kind].copy_(before_[kind]);
}

void GradientReducer::measure(std::size_t bucket) {
  const std::int64_t first = first_block_[bucket];
  rank_.device.kernels().sum_squares(dtype_of(sums_.flat), sums_.flat.data_ptr(),
                                     {blocks_.data() + first, first_block_[bucket + 1] - first},
                                     block_squares_.data_ptr<double>() + first, rank_.device.stream());
}

}  // namespace lockstep
