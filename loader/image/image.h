#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace lockstep {

struct ImageShape {
  int height = 0;
  int width = 0;
  int channels = 0;

  std::size_t bytes() const { return static_cast<std::size_t>(height) * width * channels; }
  bool operator==(const ImageShape&) const = default;
};

// The pixels are laid out as [height, width, channels], without padding.
struct ImageView {
  ImageShape shape;
  const std::uint8_t* pixels = nullptr;
  bool had_16_bits = false;  // The source file had 16 bits per channel.
};

using Pixels = std::vector<std::uint8_t>;

}  // namespace lockstep
