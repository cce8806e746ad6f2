#include "worker/parallel/reducer.h"

#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/sub.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

namespace lockstep {
namespace {

// The last bucket can't overlap with backward, so it is kept small.
constexpr double kLastBucketBytes = 1 << 20;

class GradientHook : public torch::autograd::PostAccumulateGradHook {
 public:
  explicit GradientHook(std::function<void()> action) : action_(std::move(action)) {}
  void operator()(const at::Tensor& /*parameter*/) override { action_(); }

 private:
  std::function<void()> action_;
};

std::vector<Block> cut_into_blocks(const std::vector<Slot>& slots, std::vector<std::int64_t>& first_block) {
  std::vector<Block> blocks;
  for (std::int32_t tensor = 0; const Slot& slot : slots) {
    first_block.push_back(std::ssize(blocks));
    for (std::int64_t at = 0; at < slot.length; at += kBlockLength) {
      blocks.push_back({slot.offset + at,
                        static_cast<std::int32_t>(std::min<std::int64_t>(kBlockLength, slot.length - at)),
                        tensor});
    }
    ++tensor;
  }
  first_block.push_back(std::ssize(blocks));
  return blocks;
}

}  // namespace

GradientReducer::GradientReducer(const Replica& replica, const Context& context)
    : replica_(replica),
      context_(context),
      buffers_before_(replica.buffers().clone()),
      counters_before_(replica.counters().clone()),
      blocks_(cut_into_blocks(replica.slots(), first_block_), context.device.where()),
      block_squares_(replica.weights().new_zeros({first_block_.back()}, at::kDouble)) {
  const std::int64_t ranks = context.peers.size();
  const Shape lengths{replica.weights().numel(), replica.buffers().numel(), replica.counters().numel(),
                      std::ssize(replica.slots()), (2 * ranks) + kControlWords};
  flat_ = flat_zeros(context, c10::sum_integers(lengths), replica.weights().scalar_type());
  const Tensors parts = flat_.split_with_sizes(lengths);
  buffer_changes_ = parts[1];
  counter_changes_ = parts[2];
  agreement_ = parts[4];
  const Tensors agreed = agreement_.split_with_sizes({ranks, ranks, kControlWords});
  sums_ = {.gradients = parts[0],
           .used = parts[3],
           .rank_losses = agreed[0],
           .rank_squares = agreed[1],
           .control = agreed[2]};
  for (const Slot& slot : replica.slots()) gradient_views_.push_back(slot.view_in(flat_));

  plan_buckets();
  for (std::size_t b = 0; b < buckets_.size(); ++b) {
    for (std::size_t p = buckets_[b].first_parameter; p < buckets_[b].end_parameter; ++p) {
      torch::autograd::impl::set_post_acc_grad_hooks(
          replica.parameters()[p], std::make_unique<GradientHook>([this, b] { on_gradient(b); }));
    }
  }
}

void GradientReducer::plan_buckets() {
  const double limit = context_.config.runtime().bucket_mb() * (1 << 20);
  double room = 0;
  for (std::size_t end = gradient_views_.size(); end > 0; --end) {
    const auto bytes = static_cast<double>(gradient_views_[end - 1].nbytes());
    if (buckets_.empty() || bytes > room) {
      room = buckets_.empty() ? std::min(limit, kLastBucketBytes) : limit;
      buckets_.push_back({end, end});
    }
    --buckets_.back().first_parameter;
    room -= bytes;
  }
  std::ranges::reverse(buckets_);
}

void GradientReducer::begin() {
  for (const at::Tensor& parameter : replica_.parameters()) parameter.mutable_grad().reset();
  for (Bucket& bucket : buckets_) bucket.pending = bucket.end_parameter - bucket.first_parameter;
  next_bucket_ = 0;
  sums_.used.fill_(1);
  buffers_before_.copy_(replica_.buffers());
  counters_before_.copy_(replica_.counters());
}

void GradientReducer::backward(const at::Tensor& loss, bool last) {
  // Synchronised BatchNorm issues collectives from backward, and buckets must not come between them on some
  // ranks only.
  sending_ = last && !context_.config.runtime().sync_batchnorm();
  if (loss.requires_grad()) loss.backward();
}

// Buckets go out by index, not as they fill, so that all ranks issue them in one order.
void GradientReducer::on_gradient(std::size_t bucket) {
  context_.activity.pulse().beat();
  if (!sending_) return;
  --buckets_[bucket].pending;
  for (; next_bucket_ + 1 < buckets_.size() && buckets_[next_bucket_].pending == 0; ++next_bucket_) {
    pack(buckets_[next_bucket_]);
    send(next_bucket_);
  }
}

// Autograd keeps its own gradient tensors until here: one copy is cheaper than zeroing the flat buffer and
// adding to it.
void GradientReducer::pack(const Bucket& bucket) {
  const c10::AutoGradMode no_grad(false);
  Tensors to;
  Tensors from;
  for (std::size_t p = bucket.first_parameter; p < bucket.end_parameter; ++p) {
    at::Tensor& gradient = replica_.parameters()[p].mutable_grad();
    if (gradient.defined()) {
      to.push_back(gradient_views_[p]);
      from.push_back(std::exchange(gradient, {}));
    } else {
      gradient_views_[p].zero_();
      sums_.used[static_cast<std::int64_t>(p)].zero_();
    }
  }
  if (!to.empty()) at::_foreach_copy_(to, from);
  measure(first_block_[bucket.first_parameter], first_block_[bucket.end_parameter]);
}

void GradientReducer::send(std::size_t bucket) {
  const auto start_of = [this](std::size_t b) {
    return b < buckets_.size() ? replica_.slots()[buckets_[b].first_parameter].offset : flat_.numel();
  };
  context_.peers.all_reduce(buffer_of(flat_.slice(0, start_of(bucket), start_of(bucket + 1))),
                            context_.device.stream());
}

void GradientReducer::finish(const at::Tensor& loss, double share, const at::Tensor& control) {
  for (; next_bucket_ + 1 < buckets_.size(); ++next_bucket_) {
    pack(buckets_[next_bucket_]);
    send(next_bucket_);
  }
  pack(buckets_.back());

  // Changes rather than values, so that a buffer which no rank changed keeps its bits.
  at::sub_out(buffer_changes_, replica_.buffers(), buffers_before_).mul_(share);
  counter_changes_.copy_(replica_.counters() - counters_before_).mul_(share);
  agreement_.zero_();
  const int rank = context_.peers.rank();
  if (loss.defined()) sums_.rank_losses[rank].copy_(loss);
  // A finite sum of squares also bounds each element far below where the sum over ranks could overflow.
  sums_.rank_squares[rank].copy_(block_squares_.sum() + buffer_changes_.square().sum());
  sums_.control.copy_(control);

  context_.activity.enter(Phase::kCollectives);
  send(next_bucket_);
  context_.peers.wait(context_.device.stream());
}

void GradientReducer::commit_buffers(const at::Tensor& apply) {
  at::Tensor buffers = replica_.buffers();
  at::Tensor counters = replica_.counters();
  at::where_out(buffers, apply, buffers_before_ + buffer_changes_, buffers_before_);
  at::where_out(counters, apply, counters_before_ + counter_changes_.round().to(at::kLong), counters_before_);
}

const at::Tensor& GradientReducer::measure_blocks() {
  measure(0, block_squares_.numel());
  return block_squares_;
}

void GradientReducer::measure(std::int64_t first_block, std::int64_t end_block) {
  context_.device.kernels().sum_squares(flat_.scalar_type() == at::kDouble, flat_.data_ptr(),
                                        {blocks_.data() + first_block, end_block - first_block},
                                        block_squares_.data_ptr<double>() + first_block,
                                        context_.device.stream());
}

}  // namespace lockstep
