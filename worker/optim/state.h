#pragma once

#include <optional>

#include "collectives/peer_memory.h"
#include "worker/parallel/buckets.h"

namespace lockstep {

constexpr std::string_view kHalfApplied = "the rank was lost in the middle of an update";

// An OptimizerState holds, for each kind of state such as exp_avg, this rank's ranges back to back. Shards on
// one host lie in shared memory, where they outlive their rank.
class OptimizerState {
 public:
  // `scratch` is laid out as the weights, and is free between steps.
  OptimizerState(const Buckets& buckets, const Rank& rank, at::Tensor scratch, std::size_t kinds);

  const Tensors& kinds() const { return kinds_; }
  // Call this before an update writes to the state or to the weights.
  void begin_update();
  std::int64_t updates_begun() const { return updates_begun_; }

  // No rank has room for all of a sharded state, so this tensor holds one gathered kind at a time.
  const at::Tensor& whole() const { return whole_; }
  // Gathers one kind from the shards into whole(). It is collective until go_alone() is called.
  void collect(std::size_t kind);
  // Scatters rank 0's whole(), which is zero unless `fill` writes it, to the shards. Collective.
  void distribute(std::size_t kind, const std::function<void()>& fill);

  // Lets each rank read the others' shards, where it can. Collective.
  void share();
  // Makes collect() read all shards by itself, after a rank is lost. Both functions throw if a shard is gone,
  // or is of another step.
  void go_alone();

 private:
  void check_shards() const;
  at::Tensor kind_in(const std::shared_ptr<void>& memory, std::size_t kind) const;

  const Buckets& buckets_;
  Rank rank_;
  at::Tensor whole_;
  std::int64_t length_;               // in elements, for each kind
  std::optional<PeerMemory> shared_;  // This memory holds the count of updates, and then the kinds.
  Tensors kinds_;
  std::int64_t updates_begun_ = 0;
  bool is_alone_ = false;
};

}  // namespace lockstep
