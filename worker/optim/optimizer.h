#pragma once

#include "worker/parallel/reducer.h"

namespace lockstep {

// Judges a step for each member and, where it is sound, updates the weights in one pass. Its state, its
// hyper-parameters and the loss scales all live on the device.
class Optimizer {
 public:
  Optimizer(const Replica& replica, GradientReducer& reducer, const Context& context);

  // To the state before the first step.
  void reset();
  // As a member's divergence does by itself.
  void freeze(int member);
  void set_learning_rate(int member, double rate);
  // What backward starts from.
  at::Tensor scaled(int member, const at::Tensor& loss) const;
  void step();

  // Of the last step, per member, on the device.
  const DeviceArray<Verdict>& verdicts() const { return verdicts_; }

  // As "<parameter>.<PyTorch's name for the state>". For rank 0; sharded state is as collect() left it.
  NamedTensors tensors(int member) const;
  // What of those is a host copy that only collect() changes.
  Tensors snapshots() const { return snapshots_; }
  // Collective, between steps: brings all state to rank 0's tensors(), or from there to every rank.
  void collect();
  void distribute();

 private:
  const at::Tensor& measure_gradients();

  const Replica& replica_;
  GradientReducer& reducer_;
  const Context& context_;
  Rule rule_;
  NamedTensors state_;  // for this rank's own ranges, back to back
  Tensors snapshots_;
  DeviceArray<Block> blocks_;
  at::Tensor block_squares_;
  at::Tensor member_squares_;
  at::Tensor steps_;
  at::Tensor decays_;
  LossScale first_loss_scale_;
  DeviceArray<LossScale> loss_scales_;
  DeviceArray<Hyper> hypers_;
  DeviceArray<Verdict> verdicts_;
  at::Tensor scales_;      // in loss_scales_
  at::Tensor good_steps_;  // in loss_scales_
  at::Tensor frozen_;      // in hypers_
  at::Tensor rates_;       // in hypers_
  at::Tensor applied_;     // in verdicts_
  std::vector<double> last_rates_;
};

}  // namespace lockstep
