#include "loader/image/operations.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

namespace lockstep {
namespace {

using Table = std::array<std::uint8_t, 256>;
using Histogram = std::array<std::int64_t, 256>;

std::span<std::uint8_t> values_of(Canvas image) { return {image.pixels, image.shape.bytes()}; }

// The copy is valid until this thread's next call.
const Pixels& copy_of(Canvas image) {
  thread_local Pixels copy;
  copy.assign(image.pixels, image.pixels + image.shape.bytes());
  return copy;
}

std::uint8_t truncated(float value) { return static_cast<std::uint8_t>(std::clamp(value, 0.0F, 255.0F)); }

std::uint8_t blend(float value, float other, double factor) {
  return truncated((static_cast<float>(factor) * value) + (static_cast<float>(1 - factor) * other));
}

std::uint8_t grey_of(const std::uint8_t* pixel, int channels) {
  if (channels == 1) return *pixel;
  return truncated((0.2989F * static_cast<float>(pixel[0])) + (0.587F * static_cast<float>(pixel[1])) +
                   (0.114F * static_cast<float>(pixel[2])));
}

Table table_of(const auto& function) {
  Table table{};
  for (int value = 0; value < 256; ++value) table[value] = function(value);
  return table;
}

void map_values(Canvas image, const auto& function) {
  const Table table = table_of(function);
  for (std::uint8_t& value : values_of(image)) value = table[value];
}

// `make` builds each channel's look-up table from its histogram and its least and greatest values.
void map_channels(Canvas image, const auto& make) {
  const std::span values = values_of(image);
  const std::size_t channels = image.shape.channels;
  for (std::size_t channel = 0; channel < channels; ++channel) {
    Histogram counts{};
    for (std::size_t i = channel; i < values.size(); i += channels) ++counts[values[i]];
    int low = 0;
    int high = 255;
    while (counts[low] == 0) ++low;
    while (counts[high] == 0) --high;
    if (low == high) continue;
    const Table table = make(counts, low, high);
    for (std::size_t i = channel; i < values.size(); i += channels) values[i] = table[values[i]];
  }
}

}  // namespace

void adjust_brightness(Canvas image, double factor) {
  map_values(image, [&](int value) { return blend(static_cast<float>(value), 0, factor); });
}

void adjust_contrast(Canvas image, double factor) {
  const int channels = image.shape.channels;
  std::int64_t sum = 0;
  for (std::size_t i = 0; i < image.shape.bytes(); i += channels) sum += grey_of(image.pixels + i, channels);
  const auto mean = static_cast<float>(static_cast<double>(sum) / image.shape.height / image.shape.width);
  map_values(image, [&](int value) { return blend(static_cast<float>(value), mean, factor); });
}

void adjust_saturation(Canvas image, double factor) {
  for (std::size_t i = 0; image.shape.channels == 3 && i < image.shape.bytes(); i += 3) {
    const float grey = grey_of(image.pixels + i, 3);
    for (std::uint8_t& value : std::span(image.pixels + i, 3)) value = blend(value, grey, factor);
  }
}

// Blends with a 3x3 blur. The border is its own blur, but may still lose a level to the blend's truncation.
void adjust_sharpness(Canvas image, double factor) {
  const std::uint8_t* before = copy_of(image).data();
  const std::ptrdiff_t channels = image.shape.channels;
  const std::ptrdiff_t row = image.shape.width * channels;
  const auto blurred = [&](std::ptrdiff_t i) {
    int sum = 4 * before[i];
    for (const std::ptrdiff_t at : {i - row, i, i + row})
      sum += before[at - channels] + before[at] + before[at + channels];
    return (sum + 6) / 13;
  };
  for (std::ptrdiff_t y = 0; y < image.shape.height; ++y) {
    for (std::ptrdiff_t x = 0, i = y * row; x < row; ++x, ++i) {
      const bool inside = y > 0 && y + 1 < image.shape.height && x >= channels && x + channels < row;
      image.pixels[i] = blend(before[i], static_cast<float>(inside ? blurred(i) : before[i]), factor);
    }
  }
}

// A pixel's least and greatest channel stay what they are, so only the angle on the hexagon is needed.
void adjust_hue(Canvas image, double turn) {
  const auto sixths = static_cast<float>(12 + (6 * turn));
  for (std::size_t i = 0; image.shape.channels == 3 && i < image.shape.bytes(); i += 3) {
    const std::span pixel(image.pixels + i, 3);
    const auto [low, high] = std::ranges::minmax(pixel);
    if (low == high) continue;
    const auto top = static_cast<int>(std::ranges::max_element(pixel) - pixel.begin());
    const auto chroma = static_cast<float>(high - low);
    const float hue = static_cast<float>(2 * top) +
                      (static_cast<float>(pixel[(top + 1) % 3] - pixel[(top + 2) % 3]) / chroma) + sixths;
    for (int channel = 0; channel < 3; ++channel) {
      float k = hue + static_cast<float>(5 - (2 * channel));
      k -= 6 * std::floor(k / 6);
      const float value = static_cast<float>(high) - (chroma * std::clamp(std::min(k, 4 - k), 0.0F, 1.0F));
      pixel[channel] = truncated(value * (255.999F / 255));
    }
  }
}

void posterize(Canvas image, int bits) {
  map_values(image, [&](int value) { return value & (0xff00 >> bits); });
}

void solarize(Canvas image, double threshold) {
  map_values(image, [&](int value) { return value >= threshold ? 255 - value : value; });
}

void autocontrast(Canvas image) {
  map_channels(image, [](const Histogram& /*counts*/, int low, int high) {
    const float scale = 1 / static_cast<float>(high - low) * 255;
    return table_of([&](int value) { return truncated(static_cast<float>(value - low) * scale); });
  });
}

void equalize(Canvas image) {
  map_channels(image, [](const Histogram& counts, int /*low*/, int high) {
    Histogram below{};
    std::exclusive_scan(counts.begin(), counts.end(), below.begin(), std::int64_t{0});
    const std::int64_t step = below[high] / 255;
    return table_of([&](int value) {
      return step == 0 ? value : std::min<std::int64_t>((below[value] + (step / 2)) / step, 255);
    });
  });
}

void warp(Canvas image, const std::array<double, 6>& m) {
  const std::uint8_t* before = copy_of(image).data();
  const auto [height, width, channels] = image.shape;
  const double middle_x = (width - 1) / 2.0;
  const double middle_y = (height - 1) / 2.0;
  std::uint8_t* out = image.pixels;
  for (int y = 0; y < height; ++y) {
    for (int x = 0; x < width; ++x) {
      const std::int64_t column =
          std::lrint((m[0] * (x - middle_x)) + (m[1] * (y - middle_y)) + m[2] + middle_x);
      const std::int64_t row =
          std::lrint((m[3] * (x - middle_x)) + (m[4] * (y - middle_y)) + m[5] + middle_y);
      const bool inside = row >= 0 && row < height && column >= 0 && column < width;
      for (int c = 0; c < channels; ++c)
        *out++ = inside ? before[(((row * width) + column) * channels) + c] : 0;
    }
  }
}

}  // namespace lockstep
