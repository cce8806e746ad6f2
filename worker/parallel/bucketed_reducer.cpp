#include <ATen/ops/_foreach_copy.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "base/error.h"
#include "worker/parallel/gradient_views.h"
#include "worker/parallel/reducer.h"

namespace lockstep {
namespace {

class GradientHook : public torch::autograd::PostAccumulateGradHook {
 public:
  explicit GradientHook(std::function<void(at::Tensor&)> action) : action_(std::move(action)) {}
  void operator()(const at::Tensor& parameter) override { action_(parameter.mutable_grad()); }

 private:
  std::function<void(at::Tensor&)> action_;
};

// A tensor has room for one post-accumulate hook, and that of an adopted parameter is the user's. So this
// hook goes on the parameter's accumulator node, as DistributedDataParallel's does.
class AccumulatorHook : public torch::autograd::FunctionPostHook {
 public:
  // The hook stays on the parameter for as long as the result lives.
  static std::shared_ptr<void> add(const at::Tensor& parameter, std::function<void(at::Tensor&)> action) {
    const bool was_trained = parameter.requires_grad();  // The user may have frozen it for a while.
    const auto node = torch::autograd::impl::grad_accumulator(parameter.requires_grad_());
    parameter.requires_grad_(was_trained);
    const auto key = node->add_post_hook(std::make_unique<AccumulatorHook>(parameter, std::move(action)));
    return {nullptr, [node, key](void*) { node->del_post_hook(key); }};
  }

  AccumulatorHook(at::Tensor parameter, std::function<void(at::Tensor&)> action)
      : parameter_(std::move(parameter)), action_(std::move(action)) {}
  Tensors operator()(const Tensors& outputs, const Tensors& /*inputs*/) override {
    action_(parameter_.mutable_grad());
    return outputs;
  }

 private:
  at::Tensor parameter_;
  std::function<void(at::Tensor&)> action_;
};

class BucketedReducer : public Reducer {
 public:
  BucketedReducer(const ParameterStore& store, const Gradients& gradients, const Rank& rank, bool overlap);

  void begin_slice() override;
  void backward(const at::Tensor& loss, int chunk, bool last) override;
  void end_slice(const SliceOutcome& outcome) override;
  void finish() override;

 private:
  void on_gradient(std::size_t bucket, std::size_t leaf, at::Tensor& gradient);
  void pack(std::size_t bucket);
  void send(std::size_t bucket);
  // Sums the squares of a bucket. The buffer changes count as one more bucket, after the last.
  void measure(std::size_t bucket);
  std::vector<Block> plan_measurements();

  const ParameterStore& store_;
  const Buckets& buckets_;
  const StepSums& sums_;
  const ParameterStore::Flats& before_;
  Rank rank_;
  bool overlap_;
  GradientViews views_;

  std::vector<std::int64_t> first_block_;  // Each bucket has an entry, and one more marks the end.
  DeviceArray<Block> blocks_;
  at::Tensor block_squares_;

  std::vector<std::size_t> pending_;  // Each bucket still waits for the gradients of so many leaves.
  std::vector<bool> reached_;         // This backward has given the leaf a gradient.
  std::vector<std::shared_ptr<void>> accumulator_hooks_;
  std::size_t next_bucket_ = 0;
  bool accumulating_ = false;
  bool sending_ = false;
};

BucketedReducer::BucketedReducer(const ParameterStore& store, const Gradients& gradients, const Rank& rank,
                                 bool overlap)
    : store_(store),
      buckets_(gradients.buckets()),
      sums_(gradients.sums()),
      before_(gradients.before()),
      rank_(rank),
      overlap_(overlap),
      views_(store, sums_),
      blocks_(plan_measurements(), rank.device.where()),
      block_squares_(
          store.weights().new_zeros({first_block_.back() / store.members(), store.members()}, at::kDouble)),
      pending_(buckets_.size()) {
  for (std::size_t b = 0, leaf = 0; b < buckets_.size(); ++b) {
    for (std::size_t slot = buckets_[b].first_slot; slot < buckets_[b].end_slot; ++slot) {
      for (const auto& [parameter, chunk] : store.leaves(slot)) {
        const auto action = [this, b, leaf](at::Tensor& gradient) { on_gradient(b, leaf, gradient); };
        if (store.has_adopted()) {
          accumulator_hooks_.push_back(AccumulatorHook::add(parameter, action));
        } else {
          torch::autograd::impl::set_post_acc_grad_hooks(parameter, std::make_unique<GradientHook>(action));
        }
        ++leaf;
      }
    }
  }
}

std::vector<Block> BucketedReducer::plan_measurements() {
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

void BucketedReducer::begin_slice() {
  for (std::size_t slot = 0; slot < store_.slots().size(); ++slot) {
    for (const ParameterStore::Leaf& leaf : store_.leaves(slot)) leaf.parameter.mutable_grad().reset();
  }
  for (std::size_t b = 0; b < buckets_.size(); ++b)
    pending_[b] = (buckets_[b].end_slot - buckets_[b].first_slot) * store_.vmap_chunks();
  views_.reset();
  next_bucket_ = 0;
}

void BucketedReducer::backward(const at::Tensor& loss, int /*chunk*/, bool last) {
  sending_ = last && overlap_;
  reached_.assign(views_.size(), false);
  accumulating_ = !last || sums_.flat.is_cpu();
  // The hooks must be idle afterwards, since another learner's backward may pass through these weights.
  const auto idle = c10::make_scope_exit([this] { sending_ = accumulating_ = false; });
  const GradientBuffers in_flat_buffer = views_.lend_to_kernels();
  if (loss.requires_grad()) loss.backward();
}

// Buckets go out by index, not as they fill, so that all ranks issue them in one order.
void BucketedReducer::on_gradient(std::size_t bucket, std::size_t leaf, at::Tensor& gradient) {
  rank_.activity.heartbeat().beat();
  if (!accumulating_ && !sending_) return;
  // Reentrant checkpointing gives a shared weight several gradients, so none of them shows that it is
  // complete.
  if (reached_[leaf]) {
    if (bucket < next_bucket_) {
      throw bad_input(
          "'{}' got a second gradient after its first was sent; pass use_reentrant=False to checkpoint",
          store_.slots()[leaf / store_.vmap_chunks()].name);
    }
    overlap_ = sending_ = false;
  }
  reached_[leaf] = true;
  // The gradient moves to the flat buffer, or else autograd would hold a second set of gradients.
  if (accumulating_) views_.accumulate(leaf, std::exchange(gradient, {}));
  if (!sending_) return;
  --pending_[bucket];
  for (; next_bucket_ + 1 < buckets_.size() && pending_[next_bucket_] == 0; ++next_bucket_) {
    pack(next_bucket_);
    send(next_bucket_);
  }
}

// On a GPU, autograd keeps the last backward's gradients until here, where one kernel copies them all.
void BucketedReducer::pack(std::size_t bucket) {
  const c10::AutoGradMode no_grad(false);
  Tensors to;
  Tensors from;
  std::size_t leaf = buckets_[bucket].first_slot * store_.vmap_chunks();
  for (std::size_t slot = buckets_[bucket].first_slot; slot < buckets_[bucket].end_slot; ++slot) {
    for (const auto& [parameter, chunk] : store_.leaves(slot)) {
      if (const at::Tensor gradient = std::exchange(parameter.mutable_grad(), {}); views_.has_begun(leaf)) {
        views_.accumulate(leaf, gradient);
      } else if (gradient.defined()) {
        to.push_back(views_[leaf]);
        from.push_back(dense_and_real(gradient));
      } else {
        views_.mark_unused(leaf);
      }
      ++leaf;
    }
  }
  if (!to.empty()) at::_foreach_copy_(to, from);
  measure(bucket);
}

void BucketedReducer::send(std::size_t bucket) {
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

// The last bucket is held back, since the rest of the sums travel with it.
void BucketedReducer::end_slice(const SliceOutcome& outcome) {
  for (; next_bucket_ + 1 < buckets_.size(); ++next_bucket_) {
    pack(next_bucket_);
    send(next_bucket_);
  }
  pack(next_bucket_);

  sums_.note_changes(before_, store_.flats(), outcome.share);
  measure(buckets_.size());
  sums_.note_outcome(outcome, block_squares_);
}

void BucketedReducer::finish() {
  rank_.activity.enter(Phase::kCollectives);
  send(next_bucket_);
  rank_.peers.wait(rank_.device.stream());
}

void BucketedReducer::measure(std::size_t bucket) {
  const std::int64_t first = first_block_[bucket];
  rank_.device.kernels().sum_squares(dtype_of(sums_.flat), sums_.flat.data_ptr(),
                                     {blocks_.data() + first, first_block_[bucket + 1] - first},
                                     block_squares_.data_ptr<double>() + first, rank_.device.stream());
}

}  // namespace

std::unique_ptr<Reducer> make_bucketed_reducer(const ParameterStore& store, const Gradients& gradients,
                                               const Rank& rank, bool overlap) {
  return std::make_unique<BucketedReducer>(store, gradients, rank, overlap);
}

}  // namespace lockstep
