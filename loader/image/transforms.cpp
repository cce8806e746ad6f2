#include "loader/image/transforms.h"

#include <algorithm>
#include <cstring>

namespace lockstep {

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
      const std::ptrdiff_t near_row = std::clamp<std::ptrdiff_t>(row, 0, height - 1);
      const std::ptrdiff_t near_column = std::clamp<std::ptrdiff_t>(column, 0, width - 1);
      const bool shown = jitter.repeats_edge || (near_row == row && near_column == column);
      for (std::ptrdiff_t c = 0; c < channels; ++c) {
        *out++ = shown ? image.pixels[(((near_row * width) + near_column) * channels) + c] : 0;
      }
    }
  }
}

}  // namespace lockstep
