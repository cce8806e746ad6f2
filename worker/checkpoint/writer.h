#pragma once

#include <future>

#include "worker/checkpoint/store.h"
#include "worker/context.h"

namespace lockstep {

// Writes checkpoints, and export/latest, in the background. Training pauses only for one copy of the state
// into memory that is kept for the next time. Issues no collective.
class CheckpointWriter {
 public:
  CheckpointWriter(const Context& context, NamedTensors model, NamedTensors optimizer);

  // First waits for the write before.
  void save(Manifest manifest);
  // These throw what the last write threw.
  void poll();
  void wait();

 private:
  void write(Manifest manifest) const;

  const Context& context_;
  NamedTensors model_;
  NamedTensors optimizer_;
  NamedTensors model_copy_;
  NamedTensors optimizer_copy_;
  std::future<void> writing_;  // last, so that a write ends before the copies do
};

}  // namespace lockstep
