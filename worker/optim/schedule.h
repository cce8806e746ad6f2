#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "proto/choices.h"

namespace lockstep {

class TrainerConfig;

// Where a run stands before an update.
struct SchedulePoint {
  std::int64_t epoch;
  double progress;  // from 0 at the end of the warm-up to 1 at decay_steps, or at the end of the run
};

// A value of --lr_scheduler_type. It has no state, so a resumed run needs none.
struct ScheduleEntry : Choice {
  // What becomes of the member's --lr, which is `base`. The warm-up comes on top.
  std::function<double(const TrainerConfig&, int member, double base, SchedulePoint)> rate;
  // Whether `rate` reads the progress. A search then fixes decay_steps, so that its rounds share one
  // schedule.
  bool uses_progress = false;
};

std::vector<ScheduleEntry> built_in_schedules();

// The rate of the update that follows `step` finished ones, in `epoch` of a run that ends at `last_step`.
double learning_rate(const ScheduleEntry& schedule, const TrainerConfig& config, int member,
                     std::int64_t step, std::int64_t epoch, std::int64_t last_step,
                     std::int64_t steps_per_epoch = 0);

}  // namespace lockstep
