#include <cmath>

#include "worker/optim/schedule.h"

namespace lockstep {
namespace {

constexpr double kTimescaleWithoutWarmup = 10'000;  // This is Hugging Face's default.

double inverse_sqrt_rate(const TrainerConfig& /*config*/, int /*member*/, double base, SchedulePoint at) {
  if (at.step < at.warmup) return base * at.ramp();
  const double timescale = at.warmup > 0 ? static_cast<double>(at.warmup) : kTimescaleWithoutWarmup;
  return base / std::sqrt(1 + (static_cast<double>(at.step - at.warmup) / timescale));
}

}  // namespace

ScheduleEntry inverse_sqrt_schedule() {
  return {{"inverse_sqrt", "after the warm-up, times the root of its length over the step"},
          inverse_sqrt_rate,
          /*uses_progress=*/false,
          /*has_own_warmup=*/true};
}

}  // namespace lockstep
