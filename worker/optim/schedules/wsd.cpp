#include <algorithm>
#include <cmath>

#include "proto/members.h"
#include "worker/optim/schedule.h"

namespace lockstep {
namespace {

double wsd_rate(const TrainerConfig& config, int member, double base, SchedulePoint at) {
  const double steps = std::ceil(member_value(config.decay_ratio(), member) * static_cast<double>(at.end));
  const std::int64_t start = std::max<std::int64_t>(at.warmup, at.end - std::llround(steps));
  const double progress = fraction_of(at.step - start, at.end - start);
  const double left = config.decay_type() == "cosine"   ? half_cosine(progress)
                      : config.decay_type() == "linear" ? 1 - progress
                                                        : 1 - std::sqrt(progress);
  return std::lerp(config.end_lr(), base, at.ramp() * left);
}

}  // namespace

ScheduleEntry wsd_schedule() {
  return {{"wsd", "warm-up, stable, and down to --end_lr in the last --decay_ratio",
           "decay_steps end_lr decay_ratio decay_type"},
          wsd_rate,
          /*uses_progress=*/true,
          /*has_own_warmup=*/true};
}

}  // namespace lockstep
