#pragma once

#include <future>

#include "worker/checkpoint/exports.h"
#include "worker/checkpoint/store.h"
#include "worker/rank/rank.h"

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

  // `keep` is how many checkpoints stay; 0 for all.
  CheckpointWriter(const Rank& rank, RunFolder folder, std::int64_t keep, Contents contents);

  // Waits for the previous write, and starts one.
  void save(Manifest manifest, std::function<void()> check_folder = [] {});
  // Both throw what the last write threw; only wait() blocks.
  void poll();
  void wait();

 private:
  void write(Manifest manifest, const std::function<void()>& check_folder) const;

  Rank rank_;
  RunFolder folder_;
  std::int64_t keep_;
  Contents staged_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;  // to, from
  std::future<void> writing_;                              // last, so that a write ends before the copies do
};

}  // namespace lockstep
