#include "proto/members.h"
#include "worker/optim/rules.h"

namespace lockstep {
namespace {

UpdateRule adam(const TrainerConfig& config, int member) {
  const Hyper hyper{.beta1 = member_value(config.beta1(), member),
                    .beta2 = member_value(config.beta2(), member),
                    .eps = eps_of(config, member, 1e-8)};
  if (config.amsgrad()) return {Rule::kAmsgrad, {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"}, hyper};
  return {Rule::kAdam, {"exp_avg", "exp_avg_sq"}, hyper};
}

UpdateRule adamw(const TrainerConfig& config, int member) {
  UpdateRule rule = adam(config, member);
  rule.hyper.decoupled_decay = true;
  return rule;
}

}  // namespace

OptimizerEntry adam_optimizer() {
  return {{"adam", "weight decay is added to the gradient", "beta1 beta2 eps amsgrad"}, adam};
}

OptimizerEntry adamw_optimizer() {
  return {{"adamw", "Adam with decoupled weight decay", "beta1 beta2 eps amsgrad"}, adamw};
}

}  // namespace lockstep
