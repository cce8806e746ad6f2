#include "loader/image/framing.h"

#include <algorithm>
#include <cmath>

namespace lockstep {
namespace {

constexpr int kCropAttempts = 10;

// Halves go to the even neighbour, as in Python.
double rounded(double value) { return std::nearbyint(value); }

}  // namespace

Window whole_image(ImageShape image) {
  return {{0, static_cast<double>(image.height)}, {0, static_cast<double>(image.width)}};
}

Window centre_crop(ImageShape image, int shorter_side, int side) {
  const auto centre = [&](double extent) {
    const double resized = std::floor(shorter_side * extent / std::min(image.height, image.width));
    return Interval{rounded((resized - side) / 2) * extent / resized, side * extent / resized};
  };
  return {centre(image.height), centre(image.width)};
}

Window random_crop(ImageShape image, Bounds area, Bounds ratio, Random& random) {
  const double height = image.height;
  const double width = image.width;
  for (int attempt = 0; attempt < kCropAttempts; ++attempt) {
    const double pixels = height * width * random.uniform(area.low, area.high);
    const double aspect = std::exp(random.uniform(std::log(ratio.low), std::log(ratio.high)));
    const double rows = rounded(std::sqrt(pixels / aspect));
    const double columns = rounded(std::sqrt(pixels * aspect));
    if (rows < 1 || rows > height || columns < 1 || columns > width) continue;
    const auto start = [&](double slack) {
      return static_cast<double>(random.below(std::llround(slack) + 1));
    };
    return {{start(height - rows), rows}, {start(width - columns), columns}, true};
  }
  const double rows = std::clamp(rounded(width / ratio.low), 1.0, height);
  const double columns = std::clamp(rounded(height * ratio.high), 1.0, width);
  return {{std::floor((height - rows) / 2), rows}, {std::floor((width - columns) / 2), columns}, true};
}

}  // namespace lockstep
