#pragma once

#include <optional>

#include "worker/checkpoint/writer.h"
#include "worker/step/task.h"
#include "worker/tasks/context.h"
#include "worker/train/folder_lock.h"

namespace lockstep {

// The weights and optimizer state of a task, which are the same on every rank. Only rank 0 touches files, so
// hosts need no shared file system. Unless it says otherwise, each method is collective.
class ReplicatedState {
 public:
  ReplicatedState(const Context& context, Task& task);

  // From a checkpoint whose files rank 0 has read. Without one, from the seed or from init_checkpoint.
  void load(const std::optional<Checkpoint>& checkpoint);

  // Throws if the replicas have drifted apart.
  void verify(std::int64_t step);

  // Not collective: a member's weights as they are now, on the host.
  Export export_of(int member) const;

  // Not collective: writes go on only while the claim holds.
  void guard_saves(const FolderClaim& claim) { claim_ = claim; }
  // Rank 0 starts a write.
  void save(Manifest manifest);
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
  TensorFile exported(int member) const;
  void read_checkpoint(const Checkpoint& checkpoint);
  void read_first_weights();

  const Context& context_;
  std::vector<Learner*> learners_;
  int members_;
  Export without_weights_;
  std::optional<FolderClaim> claim_;
  std::optional<CheckpointWriter> writer_;
};

}  // namespace lockstep
