#pragma once

#include "worker/core/tensors.h"

namespace lockstep {

// A StateDict holds tensors and one JSON text. It never holds a pickle, so loading one runs no code.
struct StateDict {
  NamedTensors tensors;
  std::string json;
};

// A Stateful object saves state other than weights in checkpoints, such as a counter or a replay buffer. The
// state must be the same on every rank, and may change only within a training step.
class Stateful {
 public:
  virtual ~Stateful() = default;

  virtual StateDict state_dict() const = 0;
  // The tensors are on the host, and may have other shapes than the present ones.
  virtual void load_state_dict(const StateDict& state) = 0;
  // Returns whether the ranks compare their states. Otherwise rank 0's counts.
  virtual bool is_replicated() const { return true; }
};

// Each object's name must stay the same between the starts of a run.
using Statefuls = std::map<std::string, Stateful*>;

}  // namespace lockstep
