#pragma once

#include <functional>
#include <string>
#include <vector>

#include "proto/choices.h"
#include "worker/kernels/update.h"

namespace lockstep {

class Config;
class TrainerConfig;
struct WholeTensors;

// Once a step, between a kernel that leaves directions and the step along them. Collective.
using PerTensorUpdate = std::function<void()>;

// How one member's gradients become new weights. Clipping, loss scaling and the decision to skip a step are
// the same for all rules, and stay outside.
struct UpdateRule {
  Rule kernel;                     // the same for all members of an array, as is `state`
  std::vector<std::string> state;  // PyTorch's names for what the kernel keeps of each parameter
  Hyper hyper;                     // with the fields that are the rule's own
};

// A value of --optimizer.
struct OptimizerEntry : Choice {
  std::function<UpdateRule(const TrainerConfig&, int member)> make;
  // For a kernel that leaves directions.
  std::function<PerTensorUpdate(const Config&, const WholeTensors&)> make_per_tensor_update;
  // If it is for hidden matrices alone: the entry that takes the other parameters.
  std::string for_the_rest;
};

// The member's --eps, or `usual` if there is none.
double eps_of(const TrainerConfig& config, int member, double usual);

OptimizerEntry sgd_optimizer();
OptimizerEntry adam_optimizer();
OptimizerEntry adamw_optimizer();
OptimizerEntry adadelta_optimizer();
OptimizerEntry rmsprop_optimizer();
OptimizerEntry lion_optimizer();
OptimizerEntry lamb_optimizer();
OptimizerEntry muon_optimizer();

std::vector<OptimizerEntry> built_in_optimizers();

}  // namespace lockstep
