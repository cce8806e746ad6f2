#include "loader/image/photometric.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "loader/image/framing.h"

namespace lockstep {
namespace {

constexpr int kStrengths = 31;
constexpr Bounds kErasedArea{0.02, 0.33};
constexpr Bounds kErasedRatio{0.3, 3.3};
constexpr int kErasingAttempts = 10;

// Each operation takes a strength from -1 to 1. Shears keep the top left corner fixed.
constexpr auto kTrivialOperations = std::to_array<void (*)(Canvas, double)>({
    [](Canvas, double) {},
    [](Canvas image, double s) { warp(image, {1, 0.99 * s, 0.99 * s * image.shape.height / 2, 0, 1, 0}); },
    [](Canvas image, double s) { warp(image, {1, 0, 0, 0.99 * s, 1, 0.99 * s * image.shape.width / 2}); },
    [](Canvas image, double s) { warp(image, {1, 0, std::trunc(32 * s), 0, 1, 0}); },
    [](Canvas image, double s) { warp(image, {1, 0, 0, 0, 1, std::trunc(32 * s)}); },
    [](Canvas image, double s) {
      const double angle = 0.75 * std::numbers::pi * s;
      warp(image, {std::cos(angle), -std::sin(angle), 0, std::sin(angle), std::cos(angle), 0});
    },
    [](Canvas image, double s) { adjust_brightness(image, 1 + (0.99 * s)); },
    [](Canvas image, double s) { adjust_saturation(image, 1 + (0.99 * s)); },
    [](Canvas image, double s) { adjust_contrast(image, 1 + (0.99 * s)); },
    [](Canvas image, double s) { adjust_sharpness(image, 1 + (0.99 * s)); },
    [](Canvas image, double s) { posterize(image, 8 - static_cast<int>(std::lround(6 * std::abs(s)))); },
    // The threshold is rounded to halves, so that floating-point error can't move it past a whole value.
    [](Canvas image, double s) { solarize(image, std::round(510 * (1 - std::abs(s))) / 2); },
    [](Canvas image, double) { autocontrast(image); },
    [](Canvas image, double) { equalize(image); },
});

void augment_trivially(Canvas image, Random& random) {
  const auto operation = kTrivialOperations[random.below(kTrivialOperations.size())];
  const double strength = static_cast<double>(random.below(kStrengths)) / (kStrengths - 1);
  operation(image, random.below(2) == 1 ? -strength : strength);
}

void jitter_colors(Canvas image, const std::array<double, 4>& most, Random& random) {
  constexpr std::array kAdjustments{adjust_brightness, adjust_contrast, adjust_saturation, adjust_hue};
  std::array order{0, 1, 2, 3};
  for (int last = 3; last > 0; --last) std::swap(order[last], order[random.below(last + 1)]);
  for (const int i : order) {
    if (most[i] == 0) continue;
    const bool is_hue = kAdjustments[i] == adjust_hue;
    kAdjustments[i](image, is_hue ? random.uniform(-most[i], most[i])
                                  : random.uniform(std::max(0.0, 1 - most[i]), 1 + most[i]));
  }
}

void erase_rectangle(Canvas image, const std::array<std::uint8_t, 3>& fill, Random& random) {
  const auto [height, width, channels] = image.shape;
  for (int attempt = 0; attempt < kErasingAttempts; ++attempt) {
    const double area = random.uniform(kErasedArea.low, kErasedArea.high) * height * width;
    const double ratio = std::exp(random.uniform(std::log(kErasedRatio.low), std::log(kErasedRatio.high)));
    const std::int64_t rows = std::lrint(std::sqrt(area * ratio));
    const std::int64_t columns = std::lrint(std::sqrt(area / ratio));
    if (rows >= height || columns >= width) continue;
    const std::int64_t top = random.below(height - rows + 1);
    const std::int64_t left = random.below(width - columns + 1);
    for (std::int64_t y = top; y < top + rows; ++y) {
      for (std::int64_t x = left; x < left + columns; ++x)
        std::copy_n(fill.begin(), channels, image.pixels + (((y * width) + x) * channels));
    }
    return;
  }
}

}  // namespace

void PhotometricAugment::apply(Canvas image, Random random) const {
  if (trivial_augment) augment_trivially(image, random);
  if (jitters_colors()) jitter_colors(image, color_jitter, random);
  if (random.uniform(0, 1) < erasing) erase_rectangle(image, fill, random);
}

}  // namespace lockstep
