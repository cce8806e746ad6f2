#include <algorithm>

#include "proto/layers.h"
#include "proto/members.h"
#include "worker/optim/rules.h"

namespace lockstep {
namespace {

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

}  // namespace

OptimizerEntry sgd_optimizer() {
  return {{"sgd", "with --momentum and --nesterov if they are given", "momentum nesterov", check_sgd}, sgd};
}

}  // namespace lockstep
