#pragma once

#include "loader/image/image.h"

namespace lockstep {

// Converts grey to RGB by copying, and RGB to grey with Pillow's weights.
ImageView convert_channels(ImageView image, int channels, Pixels& storage);

// A jitter pads, crops and mirrors an image in one mapping.
struct Jitter {
  int dy = 0;
  int dx = 0;
  bool mirror = false;
  bool repeats_edge = false;  // Pixels outside the image repeat its edge instead of being black.
};

// out(y, x) = image(y + dy, x' + dx), where x' is x or its mirror image.
void apply_jitter(ImageView image, Jitter jitter, std::uint8_t* out);

}  // namespace lockstep
