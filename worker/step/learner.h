#pragma once

#include <string>

#include "worker/optim/optimizer.h"
#include "worker/parallel/reducer.h"
#include "worker/parallel/slice_reducer.h"
#include "worker/step/footprint.h"
#include "worker/step/replica.h"

namespace lockstep {

// A model with all that trains it. A task has one, or like a GAN, several.
struct Learner {
  // With several, each needs a `name_prefix` such as "generator." for its tensors in files.
  Learner(const Model& model, const LearnerSetup& setup, const std::string& name_prefix = "");

  Replica replica;
  GradientReducer reducer;
  std::optional<SliceReducer> slice_reducer;  // with virtual ranks
  Optimizer optimizer;
  Footprint footprint;
};

// Of all together, with the frozen weights as they are held.
Footprint footprint_of(const std::vector<Learner*>& learners);

// Runs `work`. If that runs out of the device's memory, throws an error that says what takes it.
void explaining_memory(const Device& device, const std::vector<Learner*>& learners,
                       const std::function<void()>& work);

}  // namespace lockstep
