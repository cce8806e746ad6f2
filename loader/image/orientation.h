#pragma once

#include <string_view>

#include "loader/image/image.h"

namespace lockstep {

// Returns the orientation, 1 to 8, in a JPEG's "Exif" segment, or 1 (upright) if it has no valid one.
int exif_orientation(std::string_view segment);

ImageView turn_upright(ImageView image, int orientation, Pixels& storage);

}  // namespace lockstep
