#pragma once

#include "worker/parallel/parameter_store.h"

namespace lockstep {

struct BucketSettings {
  enum class Sharding : std::uint8_t { kAuto, kOn, kOff };

  double bucket_mb;
  Sharding sharding;
  int virtual_ranks = 0;
};

// Whether each rank updates one slice of trained weights of this size.
bool wants_shards(std::size_t bytes, const Communicator& peers, const BucketSettings& settings);

// How a replica's weights are cut for communication, and which part of them this rank updates.
class Buckets {
 public:
  struct Bucket {
    std::size_t first_slot;
    std::size_t end_slot;  // once these have their gradients, the span is complete
    Range span;            // a whole number of aligned elements per rank; may be empty
  };

  Buckets(const ParameterStore& store, const Rank& rank, const BucketSettings& settings);

  std::size_t size() const { return buckets_.size(); }
  const Bucket& operator[](std::size_t i) const { return buckets_[i]; }

  // When sharded, each rank sums and updates its share of every bucket, and holds optimizer state for that
  // alone.
  bool sharded() const { return sharded_; }
  const std::vector<Range>& local() const { return local_; }
  std::vector<Range> ranges_of(int rank) const;  // when sharded
  // Whether a norm is the sum of each rank's own ranges. With virtual ranks, its bits must not depend on
  // those, so each rank measures all.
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
