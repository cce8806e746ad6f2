#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "proto/choices.h"

namespace lockstep {

class ScheduleState;
class TrainerConfig;

// A SchedulePoint says where a run stands before an update.
struct SchedulePoint {
  std::int64_t epoch;
  double progress;          // Progress goes from 0 at the end of the warm-up to 1 at `end`.
  std::int64_t step;        // This many steps have finished.
  std::int64_t warmup;      // in steps
  std::int64_t end;         // The schedule ends at decay_steps, or else with the run.
  std::int64_t reductions;  // observe() has counted this many reductions of the rate.

  // Returns Hugging Face's warm-up factor, which is 0 in the first step and 1 after the warm-up.
  double ramp() const { return step < warmup ? static_cast<double>(step) / static_cast<double>(warmup) : 1; }
};

// A ScheduleEntry defines one value of --lr_scheduler_type.
struct ScheduleEntry : Choice {
  // `rate` returns the member's learning rate, given its --lr as `base`.
  std::function<double(const TrainerConfig&, int member, double base, SchedulePoint)> rate;
  // If `rate` depends on the end, a search fixes decay_steps, so that its rounds share one schedule.
  bool uses_progress = false;
  // Unless the schedule has its own warm-up, warm-up step n, counted from 1, gets n / warmup of `rate`.
  bool has_own_warmup = false;
  // If set, `observe` gets each regular evaluation's score (higher is better). Checkpoints hold the state.
  std::function<void(const TrainerConfig&, int member, double score, ScheduleState&)> observe;
};

// Falls from 1 to 0 along half a cosine, as `progress` goes from 0 to 1.
double half_cosine(double progress);
// Returns part / whole, clamped to [0, 1].
double fraction_of(std::int64_t part, std::int64_t whole);

// Returns the constant, step, cosine, polynomial and staircase schedules.
std::vector<ScheduleEntry> basic_schedules();
ScheduleEntry linear_schedule();
ScheduleEntry one_cycle_schedule();
ScheduleEntry wsd_schedule();
ScheduleEntry inverse_sqrt_schedule();
ScheduleEntry plateau_schedule();

std::vector<ScheduleEntry> built_in_schedules();

// Returns the rate of the update after `step` finished ones, in `epoch` of a run that ends at `last_step`.
double learning_rate(const ScheduleEntry& schedule, const TrainerConfig& config, int member,
                     std::int64_t step, std::int64_t epoch, std::int64_t last_step,
                     std::int64_t steps_per_epoch = 0, std::int64_t reductions = 0);

}  // namespace lockstep
