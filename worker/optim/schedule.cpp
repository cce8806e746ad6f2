#include "worker/optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "proto/members.h"

namespace lockstep {
namespace {

std::int64_t warmup_of(const TrainerConfig& config, int member, std::int64_t end,
                       std::int64_t steps_per_epoch) {
  if (config.warmup_steps() > 0) return config.warmup_steps();
  if (config.warmup_epochs() > 0)
    return std::llround(config.warmup_epochs() * static_cast<double>(steps_per_epoch));
  return std::llround(std::ceil(member_value(config.warmup_ratio(), member) * static_cast<double>(end)));
}

}  // namespace

double half_cosine(double progress) { return (1 + std::cos(std::numbers::pi * progress)) / 2; }

double fraction_of(std::int64_t part, std::int64_t whole) {
  return std::clamp(static_cast<double>(part) / static_cast<double>(std::max<std::int64_t>(whole, 1)), 0.0,
                    1.0);
}

std::vector<ScheduleEntry> built_in_schedules() {
  std::vector<ScheduleEntry> all = basic_schedules();
  all.insert(all.end(), {linear_schedule(), one_cycle_schedule(), wsd_schedule(), inverse_sqrt_schedule(),
                         plateau_schedule()});
  return all;
}

double learning_rate(const ScheduleEntry& schedule, const TrainerConfig& config, int member,
                     std::int64_t step, std::int64_t epoch, std::int64_t last_step,
                     std::int64_t steps_per_epoch, std::int64_t reductions) {
  const std::int64_t end = config.decay_steps() > 0 ? config.decay_steps() : last_step;
  const std::int64_t warmup = warmup_of(config, member, end, steps_per_epoch);
  const SchedulePoint point{epoch, fraction_of(step - warmup, end - warmup), step, warmup, end, reductions};
  const double rate = schedule.rate(config, member, member_value(config.lr(), member), point);
  return schedule.has_own_warmup ? rate : rate * fraction_of(step + 1, warmup);
}

}  // namespace lockstep
