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

// This collective runs once a step, between a kernel that leaves directions and the step along them.
using PerTensorUpdate = std::function<void()>;

// An UpdateRule says how one member's gradients become new weights. Clipping, loss scaling and the decision
// to skip a step are the same for all rules, and stay outside.
struct UpdateRule {
  Rule kernel;                     // All members of an array have the same `kernel` and `state`.
  std::vector<std::string> state;  // These are PyTorch's names for the kernel's per-parameter state.
  Hyper hyper;                     // The rule sets only the fields that are specific to it.
};

// An OptimizerEntry defines one value of --optimizer.
struct OptimizerEntry : Choice {
  std::function<UpdateRule(const TrainerConfig&, int member)> make;
  // Only a kernel that leaves directions has a per-tensor update.
  std::function<PerTensorUpdate(const Config&, const WholeTensors&)> make_per_tensor_update;
  // An optimizer for hidden matrices alone names here the entry that takes the other parameters.
  std::string for_the_rest;
};

// Returns the member's --eps, or `usual` if there is none.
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
