#pragma once

#include "worker/parallel/parameter_store.h"

namespace lockstep {

struct BucketSettings {
  enum class Sharding : std::uint8_t { kAuto, kOn, kOff };

  double bucket_mb;
  Sharding sharding;
  int virtual_ranks = 0;
};

// Returns whether the update of `bytes` of trained weights should be sharded across the ranks.
bool wants_shards(std::size_t bytes, const Communicator& peers, const BucketSettings& settings);

// Buckets cut a store's weights for communication, and say which part of them this rank updates.
class Buckets {
 public:
  struct Bucket {
    std::size_t first_slot;
    std::size_t end_slot;  // The span is complete once the slots before this one have their gradients.
    Range span;            // The span has a whole number of aligned elements per rank, and may be empty.
  };

  Buckets(const ParameterStore& store, const Rank& rank, const BucketSettings& settings);

  std::size_t size() const { return buckets_.size(); }
  const Bucket& operator[](std::size_t i) const { return buckets_[i]; }

  // With sharding, each rank sums, updates and holds optimizer state for only its share of every bucket.
  bool sharded() const { return sharded_; }
  const std::vector<Range>& local() const { return local_; }
  std::vector<Range> ranges_of(int rank) const;  // This applies only with sharding.
  // Returns whether a norm is summed from each rank's local ranges. With virtual ranks, its bits must not
  // depend on those ranges, so each rank measures everything.
  bool shards_norms() const { return shards_norms_; }
  std::vector<Range> measured() const;
  // Completes `flat`, of which each rank has filled its own ranges.
  void gather(const at::Tensor& flat) const;

 private:
  Rank rank_;
  std::vector<Bucket> buckets_;
  bool sharded_;
  bool shards_norms_;
  std::vector<Range> local_;
};

}  // namespace lockstep
