#pragma once

#include "worker/parallel/reducer.h"

namespace lockstep {

struct OptimizerSettings {
  Rule kernel;
  std::vector<std::string> state;     // as in UpdateRule
  std::vector<Hyper> hypers;          // by member
  std::vector<std::string> no_decay;  // patterns of parameters
  LossScale first_loss_scale;
};

// Judges a step for each member and, where it is sound, updates the weights in one pass. Its state, its
// hyper-parameters and the loss scales all live on the device.
class Optimizer {
 public:
  Optimizer(const ParameterStore& store, GradientReducer& reducer, const Rank& rank,
            const OptimizerSettings& settings);

  // Returns the optimizer to its state before the first step.
  void reset();
  // Ends the member's updates for good. The device does the same for a member that diverges.
  void freeze(int member);
  void set_learning_rate(int member, double rate);
  // The loss times the member's loss scale, for backward to start from.
  at::Tensor scaled(int member, const at::Tensor& loss) const;
  // A member for which `labelled` is given and false stays as it is.
  void step(const at::Tensor& labelled = {});

  // The last step's verdict for each member, on the device.
  const DeviceArray<Verdict>& verdicts() const { return verdicts_; }

  // The member's state on rank 0, named "<parameter>.<PyTorch's name>". Sharded state is as collect() left
  // it.
  NamedTensors tensors(int member) const;
  // Rank 0's whole copies of sharded state, on the host. Only collect() changes them.
  Tensors snapshots() const { return snapshots_; }
  // Collective, between steps: brings all state to rank 0's tensors(), or from there to every rank.
  void collect();
  void distribute();

 private:
  void make_snapshots() const;
  const at::Tensor& measure_gradients();

  const ParameterStore& store_;
  GradientReducer& reducer_;
  Rank rank_;
  Rule rule_;
  bool clips_;
  NamedTensors state_;  // for this rank's own ranges, back to back
  mutable Tensors snapshots_;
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
