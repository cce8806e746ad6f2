#include "worker/train/divergence.h"

#include <algorithm>

#include "base/log.h"

namespace lockstep {

void log_overflows(const StepResult& result) {
  for (std::size_t member = 0; member < result.faults.size(); ++member) {
    if (result.faults[member].kind != StepStatus::Fault::kOverflow) continue;
    log::info("step {}: float16 overflowed, so the update {}was skipped", result.record.step,
              result.faults.size() > 1 ? fmt::format("of member {} ", member) : "");
  }
}

std::string describe_fault(StepStatus::Fault fault, double loss, const TrainerConfig& config) {
  switch (fault) {
    case StepStatus::Fault::kLossNotFinite: return "the loss is not finite";
    case StepStatus::Fault::kLossTooLarge:
      return fmt::format("the loss {:g} is over --loss_upper_bound {:g}", loss, config.loss_upper_bound());
    default: return "a gradient or buffer is not finite";
  }
}

std::string describe_divergence(const StepResult& result, const TrainerConfig& config, Communicator& host) {
  const auto fault = std::ranges::find_if(result.faults, is_divergence);
  const double loss = result.record.members[fault - result.faults.begin()].loss;
  return fmt::format("rank {} on {}, step {}: {}", fault->blamed_rank,
                     gather_texts(host, host_name())[fault->blamed_rank], result.record.step,
                     describe_fault(fault->kind, loss, config));
}

AgreedError end_of_training(const std::string& cause, const TrainerConfig& config, int members) {
  if (members > 1) return {ExitCode::kDiverged, cause + "; every member of the array has diverged"};
  return {
      ExitCode::kDiverged,
      fmt::format("{}; training has diverged, and that update was not applied (--recovery_max_trials is {})",
                  cause, config.recovery_max_trials())};
}

}  // namespace lockstep
