#include "proto/members.h"
#include "worker/optim/rules.h"

namespace lockstep {
namespace {

UpdateRule adadelta(const TrainerConfig& config, int member) {
  return {Rule::kAdadelta,
          {"square_avg", "acc_delta"},
          {.rho = member_value(config.rho(), member), .eps = eps_of(config, member, 1e-6)}};
}

}  // namespace

OptimizerEntry adadelta_optimizer() {
  return {{"adadelta", "steps scaled by their own running size; see --rho", "rho eps"}, adadelta};
}

}  // namespace lockstep
