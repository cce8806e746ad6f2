#pragma once

#include <string_view>

#include "loader/image/image.h"

namespace lockstep {

// From a JPEG's "Exif" segment: 1 to 8, and 1 (upright) when it says nothing valid.
int exif_orientation(std::string_view segment);

ImageView turn_upright(ImageView image, int orientation, Pixels& storage);

}  // namespace lockstep
