#pragma once

#include <future>

#include "worker/checkpoint/exports.h"
#include "worker/checkpoint/store.h"
#include "worker/rank/rank.h"

namespace lockstep {

// Writes checkpoints, and export/latest. State that fits into its buffer is copied there, and written in the
// background. A larger one is written from where it lies, and only its commit is in the background.
class CheckpointWriter {
 public:
  // Tensors that hold their values only from a call of `collect` until the next round's.
  struct GatherGroup {
    std::set<std::string> names;
    std::function<void()> collect;
  };

  struct Contents {
    std::vector<TensorFile> checkpoint;
    Export exported;
    std::vector<GatherGroup> gather_groups;  // in the order in which their tensors stand in each file
    Tensors constant;                        // memory that never changes, and so needs no copy on the host
  };

  struct Settings {
    RunFolder folder;
    std::int64_t keep;  // how many checkpoints stay; 0 for all
    double buffer_bytes;
    std::optional<int> survivor;  // its rank, after another is lost; it renews no export
  };

  CheckpointWriter(const Rank& rank, Settings settings, Contents contents);

  // Waits for the previous write, and starts one. Calls each round's `collect` once, on this thread.
  void save(Manifest manifest, const std::function<void()>& check_folder = [] {});
  // Both throw what the last write threw; only wait() blocks.
  void poll();
  void wait();

 private:
  using Draft = CheckpointStore::Draft;
  struct Copy {
    at::Tensor to;
    at::Tensor from;
    std::size_t group;
  };

  // Counts from 1; 0 for a tensor of none.
  std::size_t group_of(const std::string& name) const;
  void plan_copies();
  void copy_to_buffer() const;
  std::shared_ptr<Draft> write_files(const std::function<void()>& check_folder) const;

  Rank rank_;
  Settings settings_;
  Contents contents_;
  bool buffered_ = false;
  std::vector<Copy> copies_;
  std::future<void> writing_;  // last, so that a write ends before the copies do
};

}  // namespace lockstep
