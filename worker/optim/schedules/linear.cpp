#include <cmath>

#include "proto/members.h"
#include "worker/optim/schedule.h"

namespace lockstep {
namespace {

double linear_rate(const TrainerConfig& config, int /*member*/, double base, SchedulePoint at) {
  return std::lerp(base, config.end_lr(), at.progress) * at.ramp();
}

}  // namespace

ScheduleEntry linear_schedule() {
  return {{"linear", "a straight line, down to --end_lr", "decay_steps end_lr"},
          linear_rate,
          /*uses_progress=*/true,
          /*has_own_warmup=*/true};
}

}  // namespace lockstep
