#include "loader/image/transforms.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace lockstep {
namespace {

// The source pixels, along one axis, that make one output pixel.
struct Taps {
  int first;
  std::vector<float> weights;
};

std::vector<Taps> triangle_taps(int source_size, int crop_size, int output_size) {
  const double scale = static_cast<double>(crop_size) / output_size;
  const double radius = std::max(scale, 1.0);
  std::vector<Taps> all;
  for (int i = 0; i < output_size; ++i) {
    const double centre = ((source_size - crop_size) / 2.0) + ((i + 0.5) * scale);
    Taps& taps = all.emplace_back(std::max(0, static_cast<int>(std::lround(centre - radius))));
    const int end = std::min(source_size, static_cast<int>(std::lround(centre + radius)));
    float total = 0;
    for (int at = taps.first; at < end; ++at) {
      total += taps.weights.emplace_back(std::max(0.0, 1 - (std::abs(at + 0.5 - centre) / radius)));
    }
    for (float& weight : taps.weights) weight /= total;
  }
  return all;
}

}  // namespace

ImageView convert_channels(ImageView image, int channels, Pixels& storage) {
  if (image.shape.channels == channels) return image;
  const ImageShape shape{image.shape.height, image.shape.width, channels};
  storage.resize(shape.bytes());
  for (std::size_t i = 0; i < storage.size(); ++i) {
    if (channels == 3) {
      storage[i] = image.pixels[i / 3];
    } else {
      const std::uint8_t* rgb = image.pixels + (3 * i);
      storage[i] = ((19595 * rgb[0]) + (38470 * rgb[1]) + (7471 * rgb[2]) + 0x8000) >> 16;
    }
  }
  return {shape, storage.data()};
}

ImageView fit_square(ImageView image, int side, Pixels& storage) {
  const auto [height, width, channels] = image.shape;
  if (height == side && width == side) return image;
  const int crop = std::min(height, width);
  const auto columns = triangle_taps(width, crop, side);
  const ImageShape shape{side, side, channels};
  storage.resize(shape.bytes());

  std::uint8_t* out = storage.data();
  std::vector<float> line(static_cast<std::size_t>(width) * channels);
  for (const Taps& rows : triangle_taps(height, crop, side)) {
    std::ranges::fill(line, 0.0F);
    for (std::size_t r = 0; r < rows.weights.size(); ++r) {
      const std::uint8_t* source = image.pixels + ((rows.first + r) * line.size());
      for (std::size_t i = 0; i < line.size(); ++i)
        line[i] += rows.weights[r] * static_cast<float>(source[i]);
    }
    for (const Taps& taps : columns) {
      for (int c = 0; c < channels; ++c) {
        float sum = 0.5F;  // so that the conversion rounds
        for (std::size_t t = 0; t < taps.weights.size(); ++t)
          sum += taps.weights[t] * line[((taps.first + t) * channels) + c];
        *out++ = static_cast<std::uint8_t>(std::min(sum, 255.0F));
      }
    }
  }
  return {shape, storage.data()};
}

void apply_jitter(ImageView image, Jitter jitter, std::uint8_t* out) {
  if (jitter.dy == 0 && jitter.dx == 0 && !jitter.mirror) {
    std::memcpy(out, image.pixels, image.shape.bytes());
    return;
  }
  const std::ptrdiff_t height = image.shape.height;
  const std::ptrdiff_t width = image.shape.width;
  const std::ptrdiff_t channels = image.shape.channels;
  for (std::ptrdiff_t y = 0; y < height; ++y) {
    for (std::ptrdiff_t x = 0; x < width; ++x) {
      const std::ptrdiff_t row = y + jitter.dy;
      const std::ptrdiff_t column = (jitter.mirror ? width - 1 - x : x) + jitter.dx;
      const bool inside = row >= 0 && row < height && column >= 0 && column < width;
      for (std::ptrdiff_t c = 0; c < channels; ++c) {
        *out++ = inside ? image.pixels[(((row * width) + column) * channels) + c] : 0;
      }
    }
  }
}

}  // namespace lockstep
