#pragma once

#include <optional>

#include "worker/checkpoint/writer.h"
#include "worker/tasks/task.h"

namespace lockstep {

// The weights and optimizer state of a task, which are the same on every rank. Only rank 0 touches files, so
// hosts need no shared file system. Unless it says otherwise, each method is collective.
class ReplicatedState {
 public:
  ReplicatedState(const Context& context, Task& task);

  // Reads the run folder's newest good checkpoint, for load_found().
  std::optional<Manifest> find_checkpoint();
  void load_found();
  // From the seed, or from init_checkpoint.
  void load_first();

  // Throws if the replicas have drifted apart.
  void verify(std::int64_t step);

  // Rank 0 starts a write.
  void save(const std::function<Manifest()>& manifest);
  // Not collective: throws on rank 0 if a write has failed.
  void check_saves();
  // Returns when the last checkpoint is on disk.
  void finish_saves();

 private:
  NamedTensors of_all(const std::function<NamedTensors(const Learner&)>& tensors) const;
  NamedTensors model_tensors(int member) const;
  NamedTensors optimizer_tensors(int member) const;
  CheckpointWriter::Contents contents() const;
  void initialise();
  void load(const std::function<void()>& on_rank_zero);

  const Context& context_;
  std::vector<Learner*> learners_;
  int members_;
  std::vector<std::string> class_names_;
  std::optional<Checkpoint> found_;
  std::optional<CheckpointWriter> writer_;
};

}  // namespace lockstep
