#pragma once

#include <array>

#include "base/random.h"
#include "loader/image/operations.h"

namespace lockstep {

// Applies torchvision's TrivialAugmentWide, ColorJitter and RandomErasing, in that order, after the crop and
// the flip.
struct PhotometricAugment {
  bool trivial_augment = false;
  std::array<double, 4> color_jitter{};  // [brightness, contrast, saturation, hue]
  double erasing = 0;                    // This is the probability of erasing.
  std::array<std::uint8_t, 3> fill{};    // Erased pixels get this colour.

  bool jitters_colors() const { return color_jitter != std::array<double, 4>{}; }
  bool changes_pixels() const { return trivial_augment || jitters_colors() || erasing > 0; }
  void apply(Canvas image, Random random) const;
};

}  // namespace lockstep
