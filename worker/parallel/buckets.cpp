#include "worker/parallel/buckets.h"

#include <algorithm>

namespace lockstep {
namespace {

// The last bucket can't overlap with backward, so it is kept small.
constexpr double kLastBucketBytes = 1 << 20;
// Below this size, the second exchange costs more than the smaller update saves.
constexpr std::size_t kLeastShardedBytes = std::size_t{4} << 20;

}  // namespace

// Nothing hides the all-gather after the update, so by default only ranks that share memory are sharded.
// Virtual ranks all-gather the gradients anyway, so for them it would be a second one.
bool wants_shards(std::size_t bytes, const Communicator& peers, const BucketSettings& settings) {
  if (peers.size() == 1 || settings.sharding == BucketSettings::Sharding::kOff) return false;
  if (settings.sharding == BucketSettings::Sharding::kOn) return true;
  return settings.virtual_ranks == 0 && peers.all_share_memory() && bytes >= kLeastShardedBytes;
}

Buckets::Buckets(const ParameterStore& store, const Rank& rank, const BucketSettings& settings)
    : rank_(rank),
      sharded_(wants_shards(store.weights().nbytes(), rank.peers, settings)),
      shards_norms_(sharded_ && settings.virtual_ranks == 0) {
  const std::vector<Slot>& slots = store.slots();
  const double limit = settings.bucket_mb * (1 << 20);
  double room = 0;
  for (std::size_t end = slots.size(); end > 0; --end) {
    const auto bytes =
        static_cast<double>(slots[end - 1].length * store.members() * store.weights().element_size());
    if (buckets_.empty() || bytes > room) {
      room = buckets_.empty() ? std::min(limit, kLastBucketBytes) : limit;
      buckets_.push_back({end, end});
    }
    --buckets_.back().first_slot;
    room -= bytes;
  }
  std::ranges::reverse(buckets_);
  if (buckets_.empty()) buckets_.push_back({0, 0});

  // Rounding down leaves the end of a bucket's last tensor to the next bucket, which is sent later.
  const std::int64_t unit = kAlignment * rank.peers.size();
  const std::int64_t total = store.weights().numel();
  std::int64_t begin = 0;
  for (Bucket& bucket : buckets_) {
    const std::int64_t end =
        bucket.end_slot < slots.size() ? slots[bucket.end_slot].offset / unit * unit : total;
    bucket.span = {begin, end - begin};
    begin = end;
  }
  local_ = sharded_ ? ranges_of(rank.peers.rank()) : std::vector<Range>{{0, total}};
}

std::vector<Range> Buckets::ranges_of(int rank) const {
  std::vector<Range> ranges;
  for (const Bucket& bucket : buckets_) {
    const Range share = share_of(bucket.span.size, rank_.peers.size(), rank);
    ranges.push_back({bucket.span.begin + share.begin, share.size});
  }
  return ranges;
}

std::vector<Range> Buckets::measured() const {
  const Range last = buckets_.back().span;
  return shards_norms_ ? local_ : std::vector<Range>{{0, last.begin + last.size}};
}

void Buckets::gather(const at::Tensor& flat) const {
  if (!sharded_) return;
  for (const Bucket& bucket : buckets_)
    rank_.peers.all_gather(buffer_of(flat.narrow(0, bucket.span.begin, bucket.span.size)),
                           rank_.device.stream());
  rank_.peers.wait(rank_.device.stream());
}

}  // namespace lockstep
