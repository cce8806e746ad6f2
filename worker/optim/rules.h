#pragma once

#include <functional>
#include <string>
#include <vector>

#include "proto/choices.h"
#include "worker/kernels/update.h"

namespace lockstep {

class TrainerConfig;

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
};

std::vector<OptimizerEntry> built_in_optimizers();

}  // namespace lockstep
