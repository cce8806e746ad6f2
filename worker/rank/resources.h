#pragma once

#include <memory>
#include <string>

#include "collectives/mpi/world.h"
#include "worker/device/cuda.h"
#include "worker/device/device.h"

namespace lockstep {

struct ResourceSettings {
  std::string device;          // auto, cpu or cuda
  std::string all_reduce_alg;  // checked against the device that is chosen
  int threads = 0;             // 0 chooses
  bool rebind = true;
  GpuSettings gpu;
  std::function<std::unique_ptr<Device>()> open_cpu;
  double memory_limit_mb = 0;  // 0 chooses
  int slice_threads = 0;       // with virtual ranks: each one's share of `threads`
};

// A rank's share of its host.
struct RankResources {
  std::unique_ptr<Device> device;
  int cores = 1;
  std::string description;
};

// Chooses the device and the cores, and sets LibTorch up for them. Collective.
RankResources bind_rank(const ResourceSettings& settings, const World& world, Communicator& host);

}  // namespace lockstep
