#pragma once

#include <vector>

#include "worker/parallel/replica.h"

namespace lockstep {

// Sums a replica's gradients over the ranks, in buckets that start while backward is still running.
//
// All that the ranks must agree on rides behind the gradients, in the last bucket, so a step needs no other
// collective:
//
//   | gradients, laid out like the weights | buffer changes | counter changes | used | losses | squares |
//   control |
class GradientReducer {
 public:
  // What finish() leaves, the same on every rank.
  struct Sums {
    at::Tensor gradients;
    at::Tensor used;          // per parameter: the ranks that gave it a gradient
    at::Tensor rank_losses;   // per rank
    at::Tensor rank_squares;  // per rank: not finite when its gradients or buffers were not
    at::Tensor control;       // per ControlWord
  };

  GradientReducer(const Replica& replica, const Context& context);
  GradientReducer(const GradientReducer&) = delete;
  GradientReducer& operator=(const GradientReducer&) = delete;

  // A step is begin(), any number of backward() calls (none for an empty slice), finish(), commit_buffers().
  void begin();
  void backward(const at::Tensor& loss, bool last);
  // `loss` is this rank's part of the mean, undefined if it has none; `share` is its fraction of the samples.
  void finish(const at::Tensor& loss, double share, const at::Tensor& control);
  // Buffers become the sample-weighted mean of the ranks' updates, or where `apply` is false, what they were.
  void commit_buffers(const at::Tensor& apply);

  const Sums& sums() const { return sums_; }
  Blocks blocks() const { return {blocks_.data(), block_squares_.numel()}; }
  // Fills and returns the squared norm of each block of the gradients as they are now.
  const at::Tensor& measure_blocks();

 private:
  struct Bucket {
    std::size_t first_parameter;
    std::size_t end_parameter;
    std::size_t pending = 0;
  };

  void plan_buckets();
  void on_gradient(std::size_t bucket);
  void pack(const Bucket& bucket);
  void send(std::size_t bucket);
  void measure(std::int64_t first_block, std::int64_t end_block);

  const Replica& replica_;
  const Context& context_;
  at::Tensor flat_;
  Sums sums_;
  at::Tensor buffer_changes_;
  at::Tensor counter_changes_;
  at::Tensor agreement_;  // from the losses to the end
  at::Tensor buffers_before_;
  at::Tensor counters_before_;
  Tensors gradient_views_;

  std::vector<std::int64_t> first_block_;  // per parameter, and one more for the end
  DeviceArray<Block> blocks_;
  at::Tensor block_squares_;

  std::vector<Bucket> buckets_;
  std::size_t next_bucket_ = 0;
  bool sending_ = false;
};

}  // namespace lockstep
