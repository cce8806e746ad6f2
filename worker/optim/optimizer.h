#pragma once

#include "worker/optim/groups.h"
#include "worker/optim/state.h"
#include "worker/parallel/gradients.h"

namespace lockstep {

// An Optimizer checks each member's step and, where it is sound, updates the weights a group at a time. Its
// state, its hyper-parameters and the loss scales all live on the device.
class Optimizer {
 public:
  Optimizer(const ModelSpec& model, const ParameterStore& store, Gradients& gradients, const Rank& rank,
            const OptimizerSettings& settings);

  // Returns the optimizer to its state before the first step.
  void reset();
  // Ends the member's updates for good. The device does the same for a member that diverges.
  void freeze(int member);
  void set_learning_rate(int member, double rate);
  // Returns the loss times the member's loss scale, for backward to start from.
  at::Tensor scaled(int member, const at::Tensor& loss) const;
  // A member for which `labelled` is given and false stays as it is.
  void step(const at::Tensor& labelled = {});
  // Works out the statuses as step() does, and leaves the update to a torch.optim optimizer.
  void check(const at::Tensor& labelled);

  const std::vector<ParameterGroup>& groups() const { return groups_; }
  // Returns each member's status of the last step, on the device.
  const DeviceArray<StepStatus>& statuses() const { return statuses_; }
  // Returns whether the last step came after an abort of the collectives, as a scalar on the device.
  at::Tensor was_aborted() const;
  // Returns whether step() issues collectives after its check, so that an abort could leave it half applied.
  bool exchanges_within_update() const;

  // Returns the member's state, except what is sharded. The names are "<parameter>.<PyTorch's name>".
  NamedTensors tensors(int member) const;
  // Gives every rank the tensors() of rank 0. Call it between steps. Collective.
  void distribute();

  // The sharded state comes one kind at a time, as views of state().whole().
  std::size_t sharded_kinds() const { return gradients_.buckets().sharded() ? state_.kinds().size() : 0; }
  NamedTensors sharded_tensors(std::size_t kind, int member) const;
  OptimizerState& state() { return state_; }

 private:
  // A Pass holds what one group's update needs.
  struct Pass {
    Rule rule;
    std::vector<std::string> state;  // These are the rule's names for the first kinds of state_.
    DeviceArray<Block> blocks;
    at::Tensor step_scales;  // Only a rule with a per-tensor update has step scales.
  };

  void plan_passes(const std::vector<Block>& blocks, const OptimizerSettings& settings);
  void update(std::size_t group, Rule rule) const;
  NamedTensors views_of(std::size_t kind, const at::Tensor& whole, int member) const;
  const at::Tensor& measure_gradients();

  const ParameterStore& store_;
  Gradients& gradients_;
  Rank rank_;
  std::vector<ParameterGroup> groups_;
  std::vector<Pass> passes_;  // indexed by group
  std::vector<PerTensorUpdate> per_tensor_updates_;
  bool clips_;
  OptimizerState state_;
  DeviceArray<Block> blocks_;
  at::Tensor block_squares_;
  at::Tensor member_squares_;
  at::Tensor steps_;
  at::Tensor decays_;
  LossScale first_loss_scale_;
  DeviceArray<LossScale> loss_scales_;
  DeviceArray<Hyper> hypers_;  // [groups, members]; the step's check reads the first group's
  DeviceArray<StepStatus> statuses_;
  at::Tensor scales_;      // a view of loss_scales_
  at::Tensor good_steps_;  // a view of loss_scales_
  at::Tensor frozen_;      // a view of hypers_
  at::Tensor rates_;       // a view of hypers_, [members, groups]
  at::Tensor applied_;     // a view of statuses_
  std::vector<double> last_rates_;
};

}  // namespace lockstep
