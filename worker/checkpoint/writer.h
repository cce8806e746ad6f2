#pragma once

#include <future>

#include "worker/checkpoint/store.h"
#include "worker/context.h"

namespace lockstep {

struct TensorFile {
  std::string name;
  NamedTensors tensors;
};

// Writes checkpoints, and export/latest, in the background. Training pauses only for one copy of the state
// into memory that is kept for the next time. Issues no collective.
class CheckpointWriter {
 public:
  struct Contents {
    std::vector<TensorFile> checkpoint;
    std::vector<TensorFile> exported;
    std::vector<std::string> class_names;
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
  void write_export() const;

  const Context& context_;
  Contents staged_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;  // to, from
  std::future<void> writing_;                              // last, so that a write ends before the copies do
};

fs::path export_folder(const fs::path& run_folder);

}  // namespace lockstep
