#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "proto/choices.h"

namespace lockstep {

class ScheduleState;
class TrainerConfig;

// Where a run stands before an update.
struct SchedulePoint {
  std::int64_t epoch;
  double progress;          // from 0 at the end of the warm-up to 1 at `end`
  std::int64_t step;        // finished ones
  std::int64_t warmup;      // in steps
  std::int64_t end;         // decay_steps, or the end of the run
  std::int64_t reductions;  // as observe() has counted them

  // The warm-up of Hugging Face's schedules, whose first step has no rate. It is 1 afterwards.
  double ramp() const { return step < warmup ? static_cast<double>(step) / static_cast<double>(warmup) : 1; }
};

// A value of --lr_scheduler_type.
struct ScheduleEntry : Choice {
  // What becomes of the member's --lr, which is `base`.
  std::function<double(const TrainerConfig&, int member, double base, SchedulePoint)> rate;
  // Whether `rate` depends on the end. A search then fixes decay_steps, so that its rounds share one
  // schedule.
  bool uses_progress = false;
  // Otherwise step n of the warm-up, counted from 1, has n / warmup of `rate`.
  bool has_own_warmup = false;
  // Takes the score of each regular evaluation; higher is better. Checkpoints hold the state. May be empty.
  std::function<void(const TrainerConfig&, int member, double score, ScheduleState&)> observe;
};

// From 1 down to 0, along half a cosine, as `progress` goes from 0 to 1.
double half_cosine(double progress);
// part / whole, within [0, 1].
double fraction_of(std::int64_t part, std::int64_t whole);

// Constant, step, cosine, polynomial and staircase.
std::vector<ScheduleEntry> basic_schedules();
ScheduleEntry linear_schedule();
ScheduleEntry one_cycle_schedule();
ScheduleEntry wsd_schedule();
ScheduleEntry inverse_sqrt_schedule();
ScheduleEntry plateau_schedule();

std::vector<ScheduleEntry> built_in_schedules();

// The rate of the update that follows `step` finished ones, in `epoch` of a run that ends at `last_step`.
double learning_rate(const ScheduleEntry& schedule, const TrainerConfig& config, int member,
                     std::int64_t step, std::int64_t epoch, std::int64_t last_step,
                     std::int64_t steps_per_epoch = 0, std::int64_t reductions = 0);

}  // namespace lockstep
