#pragma once

#include <string>

#include "worker/optim/optimizer.h"
#include "worker/parallel/reducer.h"
#include "worker/step/replica.h"

namespace lockstep {

// A model with all that trains it. A task has one, or like a GAN, several.
struct Learner {
  // With several, each needs a `name_prefix` such as "generator." for its tensors in files.
  Learner(const Model& model, const LearnerSetup& setup, std::string name_prefix = "")
      : replica(model, setup, std::move(name_prefix)),
        reducer(replica, setup.rank, setup.reducer),
        optimizer(model, replica, reducer, setup.rank, setup.optimizer) {}

  Replica replica;
  GradientReducer reducer;
  Optimizer optimizer;
};

}  // namespace lockstep
