#pragma once

#include <memory>
#include <string>
#include <vector>

// What the rest of the worker may ask about CUDA, in a build with it or without.
namespace lockstep {

class Device;

struct Gpu {
  std::string name;
  std::string uuid;
  std::string pci_address;  // "0000:3b:00.0"
};

struct GpuSurvey {
  std::vector<Gpu> gpus;  // those that CUDA_VISIBLE_DEVICES leaves
  std::string why_none;
};

struct GpuSettings {
  bool deterministic = false;
  bool tf32_products = false;
  bool tf32_cudnn = false;
  bool cudnn_autotune = false;
};

// The major version that this build is for, or 0.
int cuda_version();
GpuSurvey survey_gpus();
std::unique_ptr<Device> open_gpu(int index, const GpuSettings& settings);

}  // namespace lockstep
