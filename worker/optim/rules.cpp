#include "worker/optim/rules.h"

#include "proto/members.h"

namespace lockstep {

double eps_of(const TrainerConfig& config, int member, double usual) {
  return config.eps().empty() ? usual : member_value(config.eps(), member);
}

std::vector<OptimizerEntry> built_in_optimizers() {
  return {sgd_optimizer(),     adam_optimizer(), adamw_optimizer(), adadelta_optimizer(),
          rmsprop_optimizer(), lion_optimizer(), lamb_optimizer(),  muon_optimizer()};
}

}  // namespace lockstep
