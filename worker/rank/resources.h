#pragma once

#include <memory>
#include <string>

#include "collectives/mpi/world.h"
#include "proto/config.pb.h"
#include "worker/device/device.h"
#include "worker/tasks/registry.h"

namespace lockstep {

// A rank's share of its host.
struct RankResources {
  std::unique_ptr<Device> device;
  int cores = 1;
  std::string description;
};

// Chooses the device and the cores, and sets LibTorch up for them. Collective.
RankResources bind_rank(const RuntimeConfig& runtime, const Registry& registry, const World& world,
                        Communicator& host);

}  // namespace lockstep
