#pragma once

#include <memory>

#include "loader/dataset.h"

namespace lockstep {

// One member's alphas. 0 turns a kind off.
struct MixingAlphas {
  double mixup;
  double cutmix;

  bool operator==(const MixingAlphas&) const = default;
};

struct MixingSettings {
  std::int64_t seed;
  std::vector<MixingAlphas> alphas;  // by member, or one for all
  std::int64_t height = 1;           // of the images, for CutMix
  std::int64_t width = 1;
};

// How a sample is mixed: blended with its partner, whose own pixels then fill a rectangle.
struct MixingPlan {
  double label_weight = 1;  // the sample's share of the result
  double blend_weight = 1;  // its share outside the rectangle
  double top = 0;
  double bottom = 0;
  double left = 0;
  double right = 0;
};

// The fields of mixed_pairs(). A sample's own stay first and last.
enum MixedField : std::uint8_t { kFirstInput, kPartnerInput, kPartnerTarget, kMixingPlans, kFirstTarget };

// Gives each sample of one input and a target a partner from the whole data set, and a plan for each of the
// alphas. Both follow from (seed, epoch, sample). `samples` must outlive the result.
std::unique_ptr<Dataset> mixed_pairs(const Dataset& samples, MixingSettings settings);

}  // namespace lockstep
