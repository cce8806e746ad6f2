#pragma once

#include <memory>
#include <string>
#include <vector>

// These are the worker's queries about CUDA. They are available in builds with and without it.
namespace lockstep {

class Device;

struct Gpu {
  std::string name;
  std::string uuid;
  std::string pci_address;  // e.g. "0000:3b:00.0"
};

struct GpuSurvey {
  std::vector<Gpu> gpus;  // Only the GPUs that CUDA_VISIBLE_DEVICES allows are listed.
  std::string why_none;
};

struct GpuSettings {
  bool deterministic = false;
  bool tf32_products = false;
  bool tf32_cudnn = false;
  bool cudnn_autotune = false;
};

// Returns the major CUDA version of this build, or 0 for a CPU build.
int cuda_version();
GpuSurvey survey_gpus();
std::unique_ptr<Device> open_gpu(int index, const GpuSettings& settings);

}  // namespace lockstep
