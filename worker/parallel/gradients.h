#pragma once

#include "worker/parallel/buckets.h"
#include "worker/parallel/step_sums.h"

namespace lockstep {

// Gradients hold what one update of a model sums over the ranks. A Reducer fills them, and the optimizer
// reads them. Forward changes the model's buffers in place, so they also keep the buffers' values from before
// the step.
class Gradients {
 public:
  Gradients(const ParameterStore& store, const Rank& rank, const BucketSettings& settings);

  // An update starts with begin(), and ends with either commit_buffers() or roll_back_buffers().
  void begin();
  // Sets the buffers to the sample-weighted mean of the slices' values. A member whose `apply` is false keeps
  // those from before the step.
  void commit_buffers(const at::Tensor& apply);
  // Restores the buffers of an update that will not be committed. Does nothing between updates.
  void roll_back_buffers();

  // After Reducer::finish(), the sums are the same on every rank.
  const StepSums& sums() const { return sums_; }
  const Buckets& buckets() const { return buckets_; }
  // Returns the buffers and counters as they were at begin().
  const ParameterStore::Flats& before() const { return before_; }

 private:
  const ParameterStore& store_;
  Buckets buckets_;
  StepSums sums_;
  ParameterStore::Flats before_;
  // In an array, these two give the member that each element belongs to.
  at::Tensor buffer_members_;
  at::Tensor counter_members_;
  bool in_update_ = false;
};

}  // namespace lockstep
