#pragma once

#include <string_view>

#include "loader/image/framing.h"

// Decoders give grey or RGB at 8 bits, and drop alpha as Pillow's convert("RGB") does. Of several frames or
// pages they give the first. A damaged or truncated image throws bad input; it is never filled in.
namespace lockstep {

constexpr std::int64_t kMaxImagePixels = std::int64_t{1} << 27;

// Recognises the format by content. `upright` applies a JPEG's EXIF orientation.
Patch decode_image(std::string_view bytes, const Framing& framing, bool upright, Pixels& storage);

// Returns whether a file's name has an image extension, even that of a format which can't be decoded.
bool has_image_extension(std::string_view name);

Patch decode_jpeg(std::string_view bytes, const Framing& framing, bool upright, Pixels& storage);
ImageView decode_png(std::string_view bytes, Pixels& storage);
ImageView decode_bmp(std::string_view bytes, Pixels& storage);
ImageView decode_gif(std::string_view bytes, Pixels& storage);
ImageView decode_pnm(std::string_view bytes, Pixels& storage);
ImageView decode_tiff(std::string_view bytes, Pixels& storage);
ImageView decode_webp(std::string_view bytes, Pixels& storage);

std::string encode_png(ImageView image);

// Throws bad input for an empty or oversized image. Decoders call this before they allocate.
ImageShape checked_shape(std::int64_t height, std::int64_t width, int channels);
// `shape` has three channels, and `rgba` four.
ImageView without_alpha(ImageShape shape, const std::uint8_t* rgba, Pixels& storage);

}  // namespace lockstep
