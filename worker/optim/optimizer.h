#pragma once

#include "worker/optim/groups.h"
#include "worker/parallel/reducer.h"

namespace lockstep {

// Judges a step for each member and, where it is sound, updates the weights, a group at a time. Its state,
// its hyper-parameters and the loss scales all live on the device.
class Optimizer {
 public:
  Optimizer(const Model& model, const ParameterStore& store, GradientReducer& reducer, const Rank& rank,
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

  const std::vector<ParameterGroup>& groups() const { return groups_; }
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
  // What runs one group's update.
  struct Pass {
    Rule rule;
    std::vector<std::string> state;  // its names for the first of state_
    DeviceArray<Block> blocks;
    at::Tensor step_scales;  // defined for a rule with a stage
  };

  void plan_passes(const std::vector<Block>& blocks, const OptimizerSettings& settings);
  void update(std::size_t group, Rule rule) const;
  void make_snapshots() const;
  const at::Tensor& measure_gradients();

  const ParameterStore& store_;
  GradientReducer& reducer_;
  Rank rank_;
  std::vector<ParameterGroup> groups_;
  std::vector<Pass> passes_;  // by group
  std::vector<TensorStage> stages_;
  bool clips_;
  Tensors state_;  // for this rank's own ranges, back to back
  mutable Tensors snapshots_;
  DeviceArray<Block> blocks_;
  at::Tensor block_squares_;
  at::Tensor member_squares_;
  at::Tensor steps_;
  at::Tensor decays_;
  LossScale first_loss_scale_;
  DeviceArray<LossScale> loss_scales_;
  DeviceArray<Hyper> hypers_;  // [groups, members]; the first group's decide whether a step is sound
  DeviceArray<Verdict> verdicts_;
  at::Tensor scales_;      // in loss_scales_
  at::Tensor good_steps_;  // in loss_scales_
  at::Tensor frozen_;      // in hypers_
  at::Tensor rates_;       // in hypers_, as [members, groups]
  at::Tensor applied_;     // in verdicts_
  std::vector<double> last_rates_;
};

}  // namespace lockstep
