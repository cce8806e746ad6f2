#pragma once

#include <optional>

#include "worker/checkpoint/writer.h"
#include "worker/train/learner.h"

namespace lockstep {

// The weights and optimizer state of a task, which are the same on every rank. Only rank 0 touches files, so
// hosts need no shared file system. Unless it says otherwise, each method is collective.
class ReplicatedState {
 public:
  ReplicatedState(const Context& context, std::vector<Learner*> learners);

  // Reads the run folder's newest good checkpoint, for load_found().
  std::optional<Manifest> find_checkpoint();
  void load_found();
  // From the seed, or from init_checkpoint.
  void load_first();

  // Throws if the replicas have drifted apart.
  void verify(std::int64_t step);

  // These two are not collective: rank 0 starts a write, or throws if one has failed.
  void save(const std::function<Manifest()>& manifest);
  void check_saves();
  // Returns when the last checkpoint is on disk.
  void finish_saves();

 private:
  NamedTensors model_tensors() const;
  NamedTensors optimizer_tensors() const;
  void load(const std::function<void()>& on_rank_zero);

  const Context& context_;
  std::vector<Learner*> learners_;
  std::optional<Checkpoint> found_;
  std::optional<CheckpointWriter> writer_;
};

}  // namespace lockstep
