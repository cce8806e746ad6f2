#include <algorithm>
#include <cmath>

#include "proto/layers.h"
#include "proto/manifest.pb.h"
#include "proto/members.h"
#include "worker/optim/schedule.h"

namespace lockstep {
namespace {

constexpr double kLeastRelativeGain = 1e-4;  // This is ReduceLROnPlateau's threshold.

void check_plateau(const Configuration& configuration) {
  const TrainerConfig& config = configuration.values.trainer();
  configuration.require(std::ranges::max(config.gamma()) < 1, "gamma", "plateau needs a factor below 1");
  configuration.require(
      config.mode() != "train" && config.mode() != "train_and_post_eval", "lr_scheduler_type",
      "plateau goes by evaluations, and so needs evaluation data and --mode train_and_eval");
}

double plateau_rate(const TrainerConfig& config, int member, double base, SchedulePoint at) {
  return std::max(base * std::pow(member_value(config.gamma(), member), at.reductions),
                  std::min(base, config.end_lr()));
}

void observe_plateau(const TrainerConfig& config, int member, double score, ScheduleState& state) {
  const double best = state.best_score();
  const bool improved = std::isfinite(score) &&
                        (!state.has_best_score() || score > best + (kLeastRelativeGain * std::abs(best)));
  if (improved) state.set_best_score(score);
  state.set_bad_evaluations(improved ? 0 : state.bad_evaluations() + 1);
  if (state.bad_evaluations() <= member_value(config.plateau_patience(), member)) return;
  state.set_reductions(state.reductions() + 1);
  state.set_bad_evaluations(0);
}

}  // namespace

ScheduleEntry plateau_schedule() {
  return {{"plateau", "times --gamma when evaluations stop improving", "gamma plateau_patience end_lr",
           check_plateau},
          plateau_rate,
          /*uses_progress=*/false,
          /*has_own_warmup=*/false,
          observe_plateau};
}

}  // namespace lockstep
