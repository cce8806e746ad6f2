#pragma once

#include <future>

#include "worker/checkpoint/exports.h"
#include "worker/checkpoint/store.h"
#include "worker/rank/rank.h"

namespace lockstep {

// Writes checkpoints and export/latest. State that fits into the buffer is copied there, and written in the
// background. Larger state is written straight from its tensors, and only the commit is in the background.
class CheckpointWriter {
 public:
  // A group's tensors hold their values only from its `collect` call until the next group's.
  struct GatherGroup {
    std::set<std::string> names;
    std::function<void()> collect;
  };

  struct Contents {
    std::vector<TensorFile> checkpoint;
    Export exported;
    std::vector<GatherGroup> gather_groups;  // The groups follow the order of their tensors in each file.
    Tensors constant;                        // This memory never changes, so it needs no copy on the host.
  };

  struct Settings {
    RunFolder folder;
    std::int64_t keep;  // This many checkpoints are kept; 0 keeps all.
    double buffer_bytes;
    std::optional<int> survivor;  // A rank that saves after another is lost sets this, and renews no export.
  };

  CheckpointWriter(const Rank& rank, Settings settings, Contents contents);

  // Waits for the previous write, and starts another. Calls each group's `collect` once, on this thread.
  // `state_file` is written beside the tensors, unless it is empty.
  void save(
      Manifest manifest, const std::function<void()>& check_folder = [] {},
      const std::string& state_file = {});
  // poll() and wait() rethrow what the last write threw; only wait() blocks.
  void poll();
  void wait();

 private:
  using Draft = CheckpointStore::Draft;
  struct Copy {
    at::Tensor to;
    at::Tensor from;
    std::size_t group;
  };

  // Returns the tensor's gather group, counting from 1, or 0 if it is in none.
  std::size_t group_of(const std::string& name) const;
  void plan_copies();
  void copy_to_buffer() const;
  std::shared_ptr<Draft> write_files(const std::function<void()>& check_folder) const;

  Rank rank_;
  Settings settings_;
  Contents contents_;
  bool buffered_ = false;
  std::vector<Copy> copies_;
  std::future<void> writing_;  // This is declared last, so that a write ends before the copies are freed.
};

}  // namespace lockstep
