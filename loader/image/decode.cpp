#include "loader/image/decode.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"

namespace lockstep {
namespace {

// Formats that only other loaders decode are listed too, since skipping them would silently change the data.
constexpr auto kImageExtensions = std::to_array<std::string_view>(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".ppm", ".pbm", ".pnm", ".pgm", ".tif",
     ".tiff", ".gif", ".heic", ".avif", ".jxl", ".jp2"});

ImageView decode_whole(std::string_view bytes, Pixels& storage) {
  if (bytes.starts_with("\x89PNG")) return decode_png(bytes, storage);
  if (bytes.starts_with("BM")) return decode_bmp(bytes, storage);
  if (bytes.starts_with("RIFF") && bytes.find("WEBP") == 8) return decode_webp(bytes, storage);
  if (bytes.starts_with("GIF8")) return decode_gif(bytes, storage);
  if (bytes.starts_with("II") || bytes.starts_with("MM")) return decode_tiff(bytes, storage);
  if (bytes.size() > 1 && bytes[0] == 'P' && bytes[1] >= '1' && bytes[1] <= '6')
    return decode_pnm(bytes, storage);
  throw bad_input(
      "{}", bytes.empty() ? "the file is empty" : "it is not a JPEG, PNG, WebP, BMP, GIF, TIFF or PPM image");
}

}  // namespace

Patch decode_image(std::string_view bytes, const Framing& framing, bool upright, Pixels& storage) {
  if (bytes.starts_with("\xff\xd8")) return decode_jpeg(bytes, framing, upright, storage);
  const ImageView image = decode_whole(bytes, storage);
  return {image, framing.choose(image.shape)};
}

bool has_image_extension(std::string_view name) {
  const std::size_t dot = name.rfind('.');
  return dot != std::string_view::npos &&
         std::ranges::count(kImageExtensions, to_lower(name.substr(dot))) > 0;
}

ImageView without_alpha(ImageShape shape, const std::uint8_t* rgba, Pixels& storage) {
  storage.resize(shape.bytes());
  for (std::size_t i = 0; i < storage.size(); ++i) storage[i] = rgba[i + (i / 3)];
  return {shape, storage.data()};
}

ImageShape checked_shape(std::int64_t height, std::int64_t width, int channels) {
  if (height < 1 || width < 1) throw bad_input("the file holds no image");
  if (height > kMaxImagePixels / width)
    throw bad_input("{}x{} is over the limit of {} pixels", width, height, kMaxImagePixels);
  return {static_cast<int>(height), static_cast<int>(width), channels};
}

}  // namespace lockstep
