#pragma once

#include <memory>
#include <string>

#include "collectives/mpi/world.h"
#include "worker/device/cuda.h"
#include "worker/device/device.h"

namespace lockstep {

struct ResourceSettings {
  std::string device;          // auto, cpu or cuda
  std::string all_reduce_alg;  // The algorithm is checked against the chosen device.
  int threads = 0;             // 0 means automatic.
  bool rebind = true;
  GpuSettings gpu;
  std::function<std::unique_ptr<Device>()> open_cpu;
  double memory_limit_mb = 0;  // 0 means automatic.
  int slice_threads = 0;       // Each virtual rank gets this many of `threads`; it is 0 without them.
};

// A rank's share of its host.
struct RankResources {
  std::unique_ptr<Device> device;
  int cores = 1;
  std::string description;
};

// Chooses the device and the cores, and sets LibTorch up for them. This is a collective call.
RankResources bind_rank(const ResourceSettings& settings, const World& world, Communicator& host);

}  // namespace lockstep
