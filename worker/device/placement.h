#pragma once

#include <optional>
#include <string>
#include <vector>

#include "worker/device/cuda.h"

// Which device each rank takes. Decisions only; nothing here touches CUDA or another rank.
namespace lockstep {

struct Placement {
  std::optional<int> gpu;  // the CPU when empty
  std::string warning;
};

// `wanted` is auto, cpu or cuda. Ranks take the visible GPUs in turn, so a rank that a scheduler shows one
// GPU takes that one.
Placement place_rank(std::string_view wanted, const GpuSurvey& survey, int local_rank, bool host_has_gpus);

struct Claim {
  std::string host;
  std::string gpu;  // empty for the CPU
};

// Given every rank's claim, refuses two ranks on one GPU, and a mix of GPUs and CPUs.
void check_claims(const std::vector<Claim>& claims);

// Whether NVIDIA's driver shows a GPU here, whatever this build can use.
bool host_has_gpus();

}  // namespace lockstep
