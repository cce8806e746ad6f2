#pragma once

#include <optional>

#include "collectives/peer_memory.h"
#include "worker/parallel/buckets.h"

namespace lockstep {

constexpr std::string_view kHalfApplied = "the rank was lost in the middle of an update";

// The memory of an optimizer's state: for each kind, such as exp_avg, this rank's own ranges back to back.
// Shards on one host lie in shared memory, where they outlive their rank.
class OptimizerState {
 public:
  // `scratch` is laid out as the weights, and is free between steps.
  OptimizerState(const Buckets& buckets, const Rank& rank, at::Tensor scratch, std::size_t kinds);

  const Tensors& kinds() const { return kinds_; }
  // Before anything is written to it or to the weights.
  void begin_update();
  std::int64_t updates_begun() const { return updates_begun_; }

  // No rank has room for all of a sharded state, so each kind is whole in turn, and then lies here.
  const at::Tensor& whole() const { return whole_; }
  // From the shards to whole(). Collective, until go_alone().
  void collect(std::size_t kind);
  // From rank 0's whole(), which is zero unless `fill` writes it, to the shards. Collective.
  void distribute(std::size_t kind, const std::function<void()>& fill);

  // Collective: lets each rank read the others' shards, where it can.
  void share();
  // After a rank is lost, collect() reads those by itself. Both throw if a shard is gone, or is of another
  // step.
  void go_alone();

 private:
  void check_shards() const;
  at::Tensor kind_in(const std::shared_ptr<void>& memory, std::size_t kind) const;

  const Buckets& buckets_;
  Rank rank_;
  at::Tensor whole_;
  std::int64_t length_;               // of each kind
  std::optional<PeerMemory> shared_;  // the count of updates, and then the kinds
  Tensors kinds_;
  std::int64_t updates_begun_ = 0;
  bool is_alone_ = false;
};

}  // namespace lockstep
