#pragma once

#include "worker/parallel/gradient_views.h"
#include "worker/parallel/sum_tree.h"

namespace lockstep {

// Sums the gradients of virtual ranks, with the same bits on any number of real ones. No library's all-reduce
// promises an order, so the ranks exchange pieces of their partial sums, and add those themselves.
class SliceReducer {
 public:
  // The sums go to `total`.
  SliceReducer(const ParameterStore& store, const Rank& rank, const Slices& slices, const StepSums& total);

  // A slice is begin(), any number of backward() calls, and end(), within one call of parallel_for().
  void begin();
  void backward(const at::Tensor& loss, int chunk);
  // As StepSums takes them.
  void end(std::int64_t slice, const Tensors& losses, double share, const at::Tensor& control);
  // After the slices that ran side by side.
  void add(Range slices) const;
  // After this rank's last. Collective.
  void finish() const;

 private:
  // What one of the threads fills.
  struct Workspace {
    StepSums sums;
    GradientViews gradients;
    at::Tensor block_squares;
  };

  void add_piece(Range slices, Range piece) const;
  void exchange(Range piece) const;

  const ParameterStore& store_;
  Rank rank_;
  SumTree tree_;
  DeviceArray<Block> blocks_;
  std::vector<Tensors> leaves_;        // by chunk
  std::vector<Workspace> workspaces_;  // the first lies in `total`
  Tensors partial_sums_;               // the tree's stack
  at::Tensor received_;                // by place on the stack, a piece from each rank
};

}  // namespace lockstep
