#include <stdexcept>

#include "worker/device/cuda.h"
#include "worker/device/device.h"

namespace lockstep {

int cuda_version() { return 0; }

GpuSurvey survey_gpus() {
  return {{}, "this is a CPU build; docs/install.md says how to get the one for CUDA"};
}

std::unique_ptr<Device> open_gpu(int /*index*/, const GpuSettings& /*settings*/) {
  throw std::logic_error("a CPU build has no GPU to open");
}

}  // namespace lockstep
