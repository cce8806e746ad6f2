#pragma once

#include "worker/checkpoint/writer.h"
#include "worker/train/folder_lock.h"
#include "worker/train/replicated_state.h"

namespace lockstep {

// A saver writes a task's state as checkpoints and exports. Until a rank is lost, only rank 0 touches files.
// Each method is collective unless it says otherwise.
class Saver {
 public:
  Saver(const Context& context, Task& task, const ReplicatedState& state);

  // Lets go of the present weights, before `next` is loaded in their place.
  void forget_weights(const std::optional<Checkpoint>& next);
  // Writes a member's weights as they are now. Only rank 0 calls this.
  void write_export(int member, const fs::path& folder);

  // Writes go on only while rank 0's claim holds. From this call on, any rank can save_alone().
  void prepare_saves(const std::optional<FolderClaim>& claim);
  // Starts a write on rank 0.
  void save(Manifest manifest);
  // Replaces the run's state in the checkpoint that was saved last, whose tensors are still the same.
  void amend_save(const Manifest& manifest);
  // Throws on rank 0 if a write has failed. This is not collective.
  void check_saves();
  // Returns when this rank's write has ended. This is not collective.
  void wait_for_write();
  // Returns when the last checkpoint is on disk.
  void finish_saves();
  // One survivor of a lost rank calls this to write the checkpoint, and waits for it. Returns false if the
  // checkpoint is there already, and throws the reason if it can't be written.
  bool save_alone(Manifest manifest);

 private:
  const std::optional<Manifest::File>& frozen_file();
  std::set<std::string> left_out() const;
  TensorFile model_file(int member, NamedTensors tensors);
  Export export_of(Range members);
  std::vector<CheckpointWriter::GatherGroup> gather_groups() const;
  CheckpointWriter::Contents contents();
  void start_write(CheckpointWriter& writer, Manifest manifest);

  const Context& context_;
  Task& task_;
  const ReplicatedState& state_;
  std::vector<Learner*> learners_;
  int members_;
  Export without_weights_;
  Manifest::File loaded_frozen_file_;  // This file has passed its checksum, so it need not be written again.
  std::optional<Manifest::File> frozen_file_;  // This is set once the frozen weights are on disk.
  std::optional<FolderClaim> claim_;
  std::optional<CheckpointWriter> writer_;
};

}  // namespace lockstep
