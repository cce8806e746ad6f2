#pragma once

#include <string_view>

#include "loader/image/image.h"

namespace lockstep {

constexpr std::int64_t kMaxImagePixels = std::int64_t{1} << 27;

// Decodes to RGB. A damaged or truncated image throws bad input; it is never filled in with grey.
ImageView decode_jpeg(std::string_view bytes, Pixels& storage);

}  // namespace lockstep
