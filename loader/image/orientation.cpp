#include "loader/image/orientation.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr std::size_t kTiffStart = 6;
constexpr std::size_t kEntryBytes = 12;
constexpr std::size_t kOrientationTag = 0x0112;

}  // namespace

int exif_orientation(std::string_view segment) {
  const std::string_view tiff = segment.substr(std::min(segment.size(), kTiffStart));
  const bool big_endian = tiff.starts_with("MM");
  // Past the end, every number is 0.
  const auto number = [&](std::size_t at, std::size_t bytes) {
    std::size_t value = 0;
    for (std::size_t i = 0; i < bytes && at + bytes <= tiff.size(); ++i)
      value = value << 8 | static_cast<std::uint8_t>(tiff[at + (big_endian ? i : bytes - 1 - i)]);
    return value;
  };
  const std::size_t directory = number(4, 4);
  for (std::size_t i = 0; i < number(directory, 2); ++i) {
    const std::size_t entry = directory + 2 + (i * kEntryBytes);
    const auto value = static_cast<int>(number(entry + 8, 2));
    if (number(entry, 2) == kOrientationTag && value >= 1 && value <= 8) return value;
  }
  return 1;
}

ImageView turn_upright(ImageView image, int orientation, Pixels& storage) {
  const auto [height, width, channels] = image.shape;
  const bool transposed = orientation >= 5;
  const bool from_right = orientation == 2 || orientation == 3 || orientation >= 7;
  const bool from_bottom = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  const ImageShape shape = transposed ? ImageShape{width, height, channels} : image.shape;
  storage.resize(shape.bytes());
  std::uint8_t* out = storage.data();
  for (std::ptrdiff_t y = 0; y < shape.height; ++y) {
    for (std::ptrdiff_t x = 0; x < shape.width; ++x) {
      std::ptrdiff_t row = transposed ? x : y;
      std::ptrdiff_t column = transposed ? y : x;
      if (from_bottom) row = height - 1 - row;
      if (from_right) column = width - 1 - column;
      out = std::copy_n(image.pixels + (((row * width) + column) * channels), channels, out);
    }
  }
  return {shape, storage.data()};
}

}  // namespace lockstep
