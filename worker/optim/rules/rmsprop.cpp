#include <algorithm>

#include "proto/members.h"
#include "worker/optim/rules.h"

namespace lockstep {
namespace {

UpdateRule rmsprop(const TrainerConfig& config, int member) {
  const Hyper hyper{.momentum = member_value(config.momentum(), member),
                    .rho = member_value(config.rho(), member),
                    .eps = eps_of(config, member, 1e-8)};
  if (std::ranges::max(config.momentum()) == 0) return {Rule::kRmsprop, {"square_avg"}, hyper};
  return {Rule::kRmspropMomentum, {"square_avg", "momentum_buffer"}, hyper};
}

}  // namespace

OptimizerEntry rmsprop_optimizer() {
  return {{"rmsprop",
           "gradients over their running size; see --rho and --momentum",
           "rho eps momentum",
           {},
           "rho=0.99,momentum=0"},
          rmsprop};
}

}  // namespace lockstep
