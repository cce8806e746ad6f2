#pragma once

#include "base/error.h"
#include "worker/step/replica.h"

namespace lockstep {

// What a rank's memory goes to, in bytes.
struct Footprint {
  std::int64_t weights = 0;  // that are trained, with their moving average
  std::int64_t frozen = 0;
  std::int64_t gradients = 0;
  std::int64_t optimizer = 0;
  std::int64_t activations = 0;  // and all else that a step needs only while it runs

  // Of a Learner, before it has any.
  static Footprint of(const Model& model, const LearnerSetup& setup, const std::string& prefix);

  // All but the activations.
  std::string text() const;
  // Names the largest part, and what lowers it.
  Error out_of_memory(std::int64_t limit) const;
};

}  // namespace lockstep
