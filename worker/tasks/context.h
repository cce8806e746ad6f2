#pragma once

#include "collectives/communicator.h"
#include "proto/config.pb.h"
#include "worker/device/device.h"
#include "worker/rank/activity.h"
#include "worker/tasks/registry.h"

namespace lockstep {

// What every part of a rank works with. The session owns all of it.
struct Context {
  const Config& config;
  const Registry& registry;
  Activity& activity;
  Device& device;
  Communicator& host;               // for host memory
  Communicator& peers;              // for the device's memory; on a CPU, the same object
  int cores;                        // this rank's share
  const Model* imported = nullptr;  // when --model names a file

  const Signature* signature() const {
    return imported != nullptr && imported->signature ? &*imported->signature : nullptr;
  }

  // Empty for a built-in model.
  std::string model_fingerprint() const { return signature() != nullptr ? signature()->fingerprint : ""; }

  // Blocks until the device has done all that was launched, within the deadline.
  void synchronize() const {
    const auto event = device.make_event();
    event->record();
    peers.block_until([&] { return event->done(); });
  }
};

}  // namespace lockstep
