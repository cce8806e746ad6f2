#include "worker/optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "proto/members.h"

namespace lockstep {
namespace {

double fraction(std::int64_t part, std::int64_t whole) {
  return std::clamp(static_cast<double>(part) / static_cast<double>(std::max<std::int64_t>(whole, 1)), 0.0,
                    1.0);
}

double stairs(double factor, std::int64_t epoch, std::int64_t epochs_per_stair) {
  const std::int64_t stair = epoch / epochs_per_stair;
  return std::pow(factor, stair);
}

}  // namespace

std::vector<ScheduleEntry> built_in_schedules() {
  return {
      {{"constant", "--lr throughout"},
       [](const TrainerConfig&, int, double base, SchedulePoint) { return base; }},
      {{"step", "times --gamma every --step_size epochs", "step_size gamma"},
       [](const TrainerConfig& config, int member, double base, SchedulePoint at) {
         return base * stairs(member_value(config.gamma(), member), at.epoch,
                              member_value(config.step_size(), member));
       }},
      {{"cosine", "half a cosine, down to --end_lr", "decay_steps end_lr"},
       [](const TrainerConfig& config, int, double base, SchedulePoint at) {
         return std::lerp(config.end_lr(), base, (1 + std::cos(std::numbers::pi * at.progress)) / 2);
       },
       /*uses_progress=*/true},
      {{"polynomial", "down to --end_lr, with the exponent --power", "decay_steps end_lr power"},
       [](const TrainerConfig& config, int, double base, SchedulePoint at) {
         return std::lerp(config.end_lr(), base, std::pow(1 - at.progress, config.power()));
       },
       /*uses_progress=*/true},
      {{"staircase", "divided by --lr_scheduler_divisor at even intervals",
        "lr_scheduler_divisor lr_scheduler_divide_every_n_epochs"},
       [](const TrainerConfig& config, int, double base, SchedulePoint at) {
         return base /
                stairs(config.lr_scheduler_divisor(), at.epoch, config.lr_scheduler_divide_every_n_epochs());
       }},
  };
}

double learning_rate(const ScheduleEntry& schedule, const TrainerConfig& config, int member,
                     std::int64_t step, std::int64_t epoch, std::int64_t last_step,
                     std::int64_t steps_per_epoch) {
  const std::int64_t warmup =
      config.warmup_steps() > 0 ? config.warmup_steps()
                                : std::llround(config.warmup_epochs() * static_cast<double>(steps_per_epoch));
  const std::int64_t end = config.decay_steps() > 0 ? config.decay_steps() : last_step;
  const SchedulePoint point{epoch, fraction(step - warmup, end - warmup)};
  return schedule.rate(config, member, member_value(config.lr(), member), point) * fraction(step + 1, warmup);
}

}  // namespace lockstep
