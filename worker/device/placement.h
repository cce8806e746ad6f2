#pragma once

#include <optional>
#include <string>
#include <vector>

#include "worker/device/cuda.h"

// These functions decide which device each rank takes. None of them touches CUDA or another rank.
namespace lockstep {

struct Placement {
  std::optional<int> gpu;  // Without a GPU index, the rank runs on the CPU.
  std::string warning;
};

// `wanted` is auto, cpu or cuda. Ranks take the visible GPUs in turn, so if a scheduler shows a rank only one
// GPU, the rank takes that one.
Placement place_rank(std::string_view wanted, const GpuSurvey& survey, int local_rank, bool host_has_gpus);

struct Claim {
  std::string host;
  std::string gpu;  // The GPU's UUID is empty for a rank on the CPU.
};

// Throws if the ranks' claims put two ranks on one GPU, or mix GPUs and CPUs.
void check_claims(const std::vector<Claim>& claims);

// Returns whether NVIDIA's driver shows a GPU on this host, even if this build can't use it.
bool host_has_gpus();

}  // namespace lockstep
