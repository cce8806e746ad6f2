#pragma once

#include <optional>

#include "worker/checkpoint/writer.h"
#include "worker/step/task.h"
#include "worker/tasks/context.h"
#include "worker/train/folder_lock.h"

namespace lockstep {

// The weights and optimizer state of a task, which are the same on every rank. Until a rank is lost, only
// rank 0 touches files, so hosts need no shared file system. Unless it says otherwise, each method is
// collective.
class ReplicatedState {
 public:
  ReplicatedState(const Context& context, Task& task);

  // From a checkpoint whose files rank 0 has read. Without one, from the seed or from init_checkpoint.
  void load(const std::optional<Checkpoint>& checkpoint);

  // Throws if the replicas have drifted apart.
  void verify(std::int64_t step);

  // On rank 0 alone: a member's weights as they are now.
  void write_export(int member, const fs::path& folder);

  // Writes go on only while the claim holds, which is rank 0's. From here on, any rank can save_alone().
  void prepare_saves(const std::optional<FolderClaim>& claim);
  // Rank 0 starts a write.
  void save(Manifest manifest);
  // For the step that was saved last, whose tensors are still the same: replaces only the run's state.
  void amend_save(const Manifest& manifest);
  // Not collective: throws on rank 0 if a write has failed.
  void check_saves();
  // Returns when the last checkpoint is on disk.
  void finish_saves();
  // Not collective: after a rank is lost, writes the checkpoint and waits for it. Returns false if it is
  // there already. Throws the reason if it can't.
  bool save_alone(Manifest manifest);

 private:
  using Selection = std::function<NamedTensors(const Learner&)>;
  // What rank 0 has read, and has no place for yet.
  struct Pending {
    std::vector<Arrays> frozen;   // by member
    std::vector<Arrays> sharded;  // likewise
  };

  NamedTensors of_all(const Selection& tensors) const;
  NamedTensors model_tensors(int member) const;
  NamedTensors optimizer_tensors(int member) const;

  void initialise(Pending& pending);
  void read_checkpoint(const Checkpoint& checkpoint, Pending& pending);
  void read_first_weights(Pending& pending);
  void distribute(Learner& learner, const Pending& pending, bool has_optimizer_state);

  const std::optional<Manifest::File>& frozen_file();
  std::set<std::string> left_out() const;
  TensorFile model_file(int member, NamedTensors tensors);
  Export export_of(Range members);
  std::vector<CheckpointWriter::GatherGroup> gather_groups() const;
  CheckpointWriter::Contents contents();
  void start_write(CheckpointWriter& writer, Manifest manifest);

  const Context& context_;
  std::vector<Learner*> learners_;
  int members_;
  Export without_weights_;
  bool frozen_verified_ = false;
  Manifest::File loaded_frozen_file_;          // which is known to be sound
  std::optional<Manifest::File> frozen_file_;  // once it is written
  std::optional<FolderClaim> claim_;
  std::optional<CheckpointWriter> writer_;
};

}  // namespace lockstep
