#pragma once

#include <optional>

#include "worker/checkpoint/store.h"
#include "worker/step/task.h"
#include "worker/tasks/context.h"

namespace lockstep {

// This class stands for all of a task's state that is the same on every rank: its weights, its optimizers'
// state and its Statefuls. It names the tensors as checkpoints do. Only rank 0 reads files, so hosts need no
// shared file system.
class ReplicatedState {
 public:
  using Selection = std::function<NamedTensors(const Learner&)>;

  ReplicatedState(const Context& context, Task& task);

  // Loads a checkpoint whose files rank 0 has read. Without one, the weights come from the seed or from
  // init_checkpoint. Collective.
  void load(const std::optional<Checkpoint>& checkpoint);
  // Throws if the replicas have drifted apart. Collective.
  void verify(std::int64_t step);

  // Returns the selected tensors of every learner, each under its learner's prefix.
  NamedTensors of_all(const Selection& tensors) const;
  NamedTensors model_tensors(int member) const;
  // The optimizer's file holds both lists. The sharded tensors have their values only while they are
  // gathered.
  NamedTensors optimizer_tensors(int member) const;
  NamedTensors sharded_tensors(int member) const;

 private:
  // Rank 0 has read these arrays, which have no place in a tensor yet. Both lists are indexed by member.
  struct Pending {
    std::vector<Arrays> frozen;
    std::vector<Arrays> sharded;
  };

  // These parts of load() are defined with it in load_state.cpp.
  void initialise(Pending& pending);
  void read_checkpoint(const Checkpoint& checkpoint, Pending& pending);
  void read_first_weights(Pending& pending);
  void distribute(Learner& learner, const Pending& pending, bool has_optimizer_state);
  void load_statefuls(const std::optional<Checkpoint>& checkpoint);

  const Context& context_;
  Task& task_;
  std::vector<Learner*> learners_;
  int members_;
  std::string first_state_file_;  // A rollback to step 0 restores this state.
  bool frozen_verified_ = false;
};

}  // namespace lockstep
