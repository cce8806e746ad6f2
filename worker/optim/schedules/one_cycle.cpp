#include <algorithm>
#include <cmath>

#include "proto/members.h"
#include "worker/optim/schedule.h"

namespace lockstep {
namespace {

constexpr double kUsualRise = 0.3;

// As in OneCycleLR, the peak may lie between two steps.
double one_cycle_rate(const TrainerConfig& config, int member, double base, SchedulePoint at) {
  const double ratio = member_value(config.warmup_ratio(), member);
  const bool in_steps = config.warmup_steps() > 0 || config.warmup_epochs() > 0;
  const auto end = static_cast<double>(at.end);
  const double peak =
      (in_steps ? static_cast<double>(at.warmup) : (ratio > 0 ? ratio : kUsualRise) * end) - 1;
  const double first = base / member_value(config.div_factor(), member);
  const double step = std::min(static_cast<double>(at.step), end - 1);
  if (step <= peak) return std::lerp(base, first, peak > 0 ? half_cosine(step / peak) : 0);
  return std::lerp(first / member_value(config.final_div_factor(), member), base,
                   half_cosine((step - peak) / (end - 1 - peak)));
}

}  // namespace

ScheduleEntry one_cycle_schedule() {
  return {{"one_cycle", "up to --lr in the warm-up, or in 30% of the run, and down again",
           "decay_steps div_factor final_div_factor"},
          one_cycle_rate,
          /*uses_progress=*/true,
          /*has_own_warmup=*/true};
}

}  // namespace lockstep
