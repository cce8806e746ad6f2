#include "worker/optim/rules.h"

#include <algorithm>

#include "proto/layers.h"
#include "proto/members.h"

namespace lockstep {
namespace {

double eps_of(const TrainerConfig& config, int member, double usual) {
  return config.eps().empty() ? usual : member_value(config.eps(), member);
}

void check_sgd(const Configuration& configuration) {
  const TrainerConfig& config = configuration.values.trainer();
  configuration.require(!config.nesterov() || std::ranges::max(config.momentum()) > 0, "nesterov",
                        "needs a --momentum above 0");
}

UpdateRule sgd(const TrainerConfig& config, int member) {
  if (std::ranges::max(config.momentum()) == 0) return {Rule::kSgd};
  return {config.nesterov() ? Rule::kNesterov : Rule::kMomentum,
          {"momentum_buffer"},
          {.momentum = member_value(config.momentum(), member)}};
}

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

UpdateRule adadelta(const TrainerConfig& config, int member) {
  return {Rule::kAdadelta,
          {"square_avg", "acc_delta"},
          {.rho = member_value(config.rho(), member), .eps = eps_of(config, member, 1e-6)}};
}

}  // namespace

std::vector<OptimizerEntry> built_in_optimizers() {
  return {
      {{"sgd", "with --momentum and --nesterov if they are given", "momentum nesterov", check_sgd}, sgd},
      {{"adam", "weight decay is added to the gradient", "beta1 beta2 eps amsgrad"}, adam},
      {{"adamw", "Adam with decoupled weight decay", "beta1 beta2 eps amsgrad"}, adamw},
      {{"adadelta", "steps scaled by their own running size; see --rho", "rho eps"}, adadelta},
  };
}

}  // namespace lockstep
