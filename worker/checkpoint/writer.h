#pragma once

#include <future>

#include "worker/checkpoint/exports.h"
#include "worker/checkpoint/store.h"
#include "worker/tasks/context.h"

namespace lockstep {

// Writes checkpoints, and export/latest, in the background. Training pauses only for one copy of the state
// into memory that is kept for the next time. Issues no collective.
class CheckpointWriter {
 public:
  struct Contents {
    std::vector<TensorFile> checkpoint;
    Export exported;
    Tensors snapshots;  // host memory that stays as it is during a write, and so needs no copy
  };

  CheckpointWriter(const Context& context, Contents contents);

  // First waits for the write before.
  void save(Manifest manifest);
  // These throw what the last write threw.
  void poll();
  void wait();

 private:
  void write(Manifest manifest) const;

  const Context& context_;
  Contents staged_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;  // to, from
  std::future<void> writing_;                              // last, so that a write ends before the copies do
};

}  // namespace lockstep
