#include "worker/optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "proto/members.h"

namespace lockstep {

double learning_rate(const TrainerConfig& config, int member, std::int64_t step, std::int64_t epoch,
                     std::int64_t last_step) {
  const std::string& type = config.lr_scheduler_type();
  const std::int64_t warmup = config.warmup_steps();
  const auto fraction = [](std::int64_t part, std::int64_t whole) {
    return std::clamp(static_cast<double>(part) / static_cast<double>(std::max<std::int64_t>(whole, 1)), 0.0,
                      1.0);
  };
  const auto stairs = [epoch](double factor, std::int64_t epochs_per_stair) {
    const std::int64_t stair = epoch / epochs_per_stair;
    return std::pow(factor, stair);
  };
  const double progress =
      fraction(step - warmup, (config.decay_steps() > 0 ? config.decay_steps() : last_step) - warmup);

  double rate = member_value(config.lr(), member);
  if (type == "step")
    rate *= stairs(member_value(config.gamma(), member), member_value(config.step_size(), member));
  if (type == "staircase")
    rate /= stairs(config.lr_scheduler_divisor(), config.lr_scheduler_divide_every_n_epochs());
  if (type == "cosine")
    rate = std::lerp(config.end_lr(), rate, (1 + std::cos(std::numbers::pi * progress)) / 2);
  if (type == "polynomial") rate = std::lerp(config.end_lr(), rate, std::pow(1 - progress, config.power()));
  return rate * fraction(step + 1, warmup);
}

}  // namespace lockstep
