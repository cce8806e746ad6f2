#include "proto/members.h"
#include "worker/optim/rules.h"

namespace lockstep {
namespace {

UpdateRule lion(const TrainerConfig& config, int member) {
  return {Rule::kLion,
          {"exp_avg"},
          {.beta1 = member_value(config.beta1(), member),
           .beta2 = member_value(config.beta2(), member),
           .decoupled_decay = true}};
}

}  // namespace

OptimizerEntry lion_optimizer() {
  return {
      {"lion", "the sign of the momentum; it takes a tenth of AdamW's rate", "beta1 beta2", {}, "beta2=0.99"},
      lion};
}

}  // namespace lockstep
