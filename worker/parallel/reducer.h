#pragma once

#include <vector>

#include "worker/parallel/buckets.h"
#include "worker/parallel/gradient_views.h"

namespace lockstep {

struct ReducerSettings {
  BucketSettings buckets;
  // Whether buckets leave during backward. They can't if backward issues collectives of its own, as
  // synchronised BatchNorm does: a bucket would come between those on some ranks only.
  bool overlap;
};

// StepSums a replica's gradients over the ranks, in buckets that start while backward is still running. The
// rest of the StepSums goes with the last bucket.
class GradientReducer {
 public:
  GradientReducer(const ParameterStore& store, const Rank& rank, const ReducerSettings& settings);
  GradientReducer(const GradientReducer&) = delete;
  GradientReducer& operator=(const GradientReducer&) = delete;

  // A step is begin(), any number of backward() calls (none for an empty slice), finish(), commit_buffers().
  // With virtual ranks, a SliceReducer takes the place of the middle two.
  void begin();
  // `last` is for each chunk's last call.
  void backward(const at::Tensor& loss, bool last);
  // `losses` are this rank's parts of the members' means, if it has any; `share` is its fraction of the
  // samples.
  void finish(const Tensors& losses, double share, const at::Tensor& control);
  // Buffers become the sample-weighted mean of the ranks' updates, or for a member whose `apply` is false,
  // what they were.
  void commit_buffers(const at::Tensor& apply);
  // For a step that will not be committed: the buffers become what they were. Does nothing between steps.
  void abandon();

  // What finish() leaves, the same on every rank.
  const StepSums& sums() const { return sums_; }
  const Buckets& buckets() const { return buckets_; }

 private:
  void on_gradient(std::size_t bucket, std::size_t leaf, at::Tensor& gradient);
  void pack(std::size_t bucket);
  void send(std::size_t bucket);
  // Bucket number buckets_.size() is the buffer changes.
  void measure(std::size_t bucket);
  std::vector<Block> plan_measurements();

  const ParameterStore& store_;
  Rank rank_;
  bool overlap_;
  Buckets buckets_;
  StepSums sums_;
  GradientViews views_;
  ParameterStore::Flats before_;  // the buffers and counters at begin()
  at::Tensor buffer_members_;     // of each element, in an array
  at::Tensor counter_members_;

  std::vector<std::int64_t> first_block_;  // per bucket, and one more for the end
  DeviceArray<Block> blocks_;
  at::Tensor block_squares_;

  std::vector<std::size_t> pending_;  // per bucket: leaves without their gradient
  std::size_t next_bucket_ = 0;
  bool in_step_ = false;
  bool accumulating_ = false;
  bool sending_ = false;
};

}  // namespace lockstep
