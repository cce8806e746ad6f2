#pragma once

#include "worker/parallel/reducer.h"

namespace lockstep {

// Judges a step and, if it is sound, updates the weights in one pass. Its state, its hyper-parameters and
// the loss scale all live on the device.
class Optimizer {
 public:
  Optimizer(const Replica& replica, const Context& context);

  // To the state before the first step.
  void reset();
  void set_learning_rate(double rate);
  // What backward starts from.
  at::Tensor scaled(const at::Tensor& loss) const;
  void step(GradientReducer& reducer);

  // Of the last step, on the device.
  const DeviceArray<Verdict>& verdict() const { return verdict_; }

  // As "<parameter>.<PyTorch's name for the state>".
  NamedTensors tensors() const;
  Tensors flat_buffers() const;

 private:
  const Replica& replica_;
  const Context& context_;
  Rule rule_;
  NamedTensors state_;
  at::Tensor steps_;
  at::Tensor decays_;
  LossScale first_loss_scale_;
  DeviceArray<LossScale> loss_scale_;
  DeviceArray<Hyper> hyper_;
  DeviceArray<Verdict> verdict_;
  at::Tensor scale_;       // in loss_scale_
  at::Tensor good_steps_;  // in loss_scale_
  at::Tensor rate_;        // in hyper_
  double last_rate_ = 0;
};

}  // namespace lockstep
