#include <cmath>

#include "proto/members.h"
#include "worker/optim/schedule.h"

namespace lockstep {
namespace {

double stairs(double factor, std::int64_t epoch, std::int64_t epochs_per_stair) {
  const std::int64_t stair = epoch / epochs_per_stair;
  return std::pow(factor, stair);
}

}  // namespace

std::vector<ScheduleEntry> basic_schedules() {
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
         return std::lerp(config.end_lr(), base, half_cosine(at.progress));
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

}  // namespace lockstep
