#include "worker/optim/state.h"

#include <atomic>

#include "worker/device/host_allocator.h"

namespace lockstep {
namespace {

constexpr std::int64_t kHeaderBytes = 64;

std::atomic_ref<std::int64_t> updates_in(void* memory) {
  return std::atomic_ref(*static_cast<std::int64_t*>(memory));
}

// Pairs each of `ranges` in `whole` with its part of `shards`.
void for_each_shard(const std::vector<Range>& ranges, const at::Tensor& whole, const at::Tensor& shards,
                    const auto& action) {
  std::int64_t at = 0;
  for (const auto [begin, size] : ranges)
    action(whole.narrow(0, begin, size), shards.narrow(0, std::exchange(at, at + size), size));
}

void copy_shards(const std::vector<Range>& ranges, const at::Tensor& whole, const at::Tensor& shards) {
  for_each_shard(ranges, whole, shards,
                 [](const at::Tensor& place, const at::Tensor& shard) { place.copy_(shard); });
}

}  // namespace

OptimizerState::OptimizerState(const Buckets& buckets, const Rank& rank, at::Tensor scratch,
                               std::size_t kinds)
    : buckets_(buckets),
      rank_(rank),
      whole_(std::move(scratch)),
      length_(whole_.numel() / (buckets.sharded() ? rank.peers.size() : 1)) {
  std::shared_ptr<void> memory;
  if (buckets.sharded() && rank.peers.all_share_memory()) {
    const std::int64_t bytes =
        kHeaderBytes + (static_cast<std::int64_t>(kinds) * length_ * whole_.element_size());
    memory = counted_memory(bytes, [&] { return shared_.emplace(bytes).local(); });
  }
  for (std::size_t kind = 0; kind < kinds; ++kind)
    kinds_.push_back(memory ? kind_in(memory, kind) : whole_.new_zeros({length_}));
}

at::Tensor OptimizerState::kind_in(const std::shared_ptr<void>& memory, std::size_t kind) const {
  std::byte* start =
      static_cast<std::byte*>(memory.get()) + kHeaderBytes + (kind * length_ * whole_.element_size());
  return tensor_over({memory, start}, {length_}, whole_.scalar_type(), at::kCPU);
}

void OptimizerState::begin_update() {
  ++updates_begun_;
  if (shared_) updates_in(shared_->local().get()).exchange(updates_begun_);
}

void OptimizerState::collect(std::size_t kind) {
  if (!is_alone_) {
    copy_shards(buckets_.local(), whole_, kinds_[kind]);
    buckets_.gather(whole_);
    return rank_.synchronize();
  }
  if (!shared_) throw std::logic_error("go_alone() has refused");
  for (int rank = 0; const auto& memory : shared_->of_all())
    copy_shards(buckets_.ranges_of(rank++), whole_, kind_in(memory, kind));
  check_shards();  // A frozen rank may have woken during the copy.
}

void OptimizerState::distribute(std::size_t kind, const std::function<void()>& fill) {
  whole_.zero_();
  if (rank_.host.rank() == 0) fill();
  rank_.broadcast(whole_);
  for_each_shard(buckets_.local(), whole_, kinds_[kind],
                 [](const at::Tensor& place, const at::Tensor& shard) { shard.copy_(place); });
}

void OptimizerState::share() {
  if (shared_) shared_->attach(rank_.host);
}

void OptimizerState::go_alone() {
  if (!buckets_.sharded() || kinds_.empty()) return;
  check_shards();
  whole_ = whole_.new_empty(whole_.sizes());  // The other ranks can write to the scratch memory.
  is_alone_ = true;
}

// A step ends only after every rank's update, so a shard whose rank has begun no further one is whole.
void OptimizerState::check_shards() const {
  if (!shared_ || shared_->of_all().empty())
    throw failure("the lost rank had a shard of the optimizer's state (--shard_update)");
  std::atomic_thread_fence(std::memory_order_acquire);
  for (const auto& memory : shared_->of_all()) {
    if (updates_in(memory.get()) != updates_begun_) throw failure("{}", kHalfApplied);
  }
}

}  // namespace lockstep
