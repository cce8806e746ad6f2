#pragma once

#include "collectives/exchange.h"
#include "proto/config.pb.h"
#include "worker/step/stepper.h"

// These functions report steps that went wrong numerically.
namespace lockstep {

// An overflow of float16 only skips an update. Every other fault means that the member has diverged.
inline bool is_divergence(const Fault& fault) { return fault.kind > StepStatus::Fault::kOverflow; }

void log_overflows(const StepResult& result);
std::string describe_fault(StepStatus::Fault fault, double loss, const TrainerConfig& config);
// Names the rank, the host, the step and the fault of the first member that has diverged. Collective.
std::string describe_divergence(const StepResult& result, const TrainerConfig& config, Communicator& host);
// Returns the error for a divergence that can't be rolled back.
AgreedError end_of_training(const std::string& cause, const TrainerConfig& config, int members);

}  // namespace lockstep
