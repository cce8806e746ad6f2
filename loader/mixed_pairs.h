#pragma once

#include <memory>

#include "loader/dataset.h"

namespace lockstep {

// MixingAlphas holds one member's alphas. An alpha of 0 turns that kind of mixing off.
struct MixingAlphas {
  double mixup;
  double cutmix;

  bool operator==(const MixingAlphas&) const = default;
};

struct MixingSettings {
  std::int64_t seed;
  std::vector<MixingAlphas> alphas;  // indexed by member, or one entry for all
  std::int64_t height = 1;           // CutMix needs the images' height and width.
  std::int64_t width = 1;
};

// A MixingPlan blends a sample with its partner, and then fills a rectangle with the partner's pixels.
struct MixingPlan {
  double label_weight = 1;  // the sample's share of the result
  double blend_weight = 1;  // the sample's share outside the rectangle
  double top = 0;
  double bottom = 0;
  double left = 0;
  double right = 0;
};

// MixedField numbers the fields of mixed_pairs(). The sample's input stays first, and its target last.
enum MixedField : std::uint8_t { kFirstInput, kPartnerInput, kPartnerTarget, kMixingPlans, kFirstTarget };

// Gives each sample of one input and a target a partner from the whole data set, and a plan for each of the
// alphas. Both follow from (seed, epoch, sample). `samples` must outlive the result.
std::unique_ptr<Dataset> mixed_pairs(const Dataset& samples, MixingSettings settings);

}  // namespace lockstep
