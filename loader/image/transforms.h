#pragma once

#include "loader/image/image.h"

namespace lockstep {

// Grey to RGB by copying, and RGB to grey with Pillow's weights.
ImageView convert_channels(ImageView image, int channels, Pixels& storage);

// Pad, crop and mirror, as one mapping.
struct Jitter {
  int dy = 0;
  int dx = 0;
  bool mirror = false;
  bool repeats_edge = false;  // outside the image, which is otherwise black
};

// out(y, x) = image(y + dy, x' + dx), where x' is x or its mirror image.
void apply_jitter(ImageView image, Jitter jitter, std::uint8_t* out);

}  // namespace lockstep
