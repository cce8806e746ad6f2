#pragma once

#include "base/error.h"
#include "worker/core/model_spec.h"

namespace lockstep {

struct LearnerSetup;

// A footprint says what a rank's memory goes to, in bytes.
struct Footprint {
  std::int64_t weights = 0;  // These are the trained weights, with their moving average.
  std::int64_t frozen = 0;
  std::int64_t gradients = 0;
  std::int64_t optimizer = 0;
  std::int64_t activations = 0;  // This includes all else that a step needs only while it runs.

  // Predicts the footprint of a learner that is yet to be made.
  static Footprint of(const ModelSpec& model, const LearnerSetup& setup, const std::string& prefix);

  // Describes all parts except the activations.
  std::string text() const;
  // Returns an error that names the largest part, and what lowers it.
  Error out_of_memory(std::int64_t limit) const;
};

}  // namespace lockstep
