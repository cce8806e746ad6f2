#include "loader/image/decode.h"

#include <webp/decode.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"

namespace lockstep {
namespace {

// With those that other loaders would train on: passing over them would change the data in silence.
constexpr std::array<std::string_view, 16> kImageExtensions{
    ".jpg", ".jpeg", ".jpe",  ".jfif", ".png",  ".webp", ".bmp", ".ppm",
    ".pgm", ".tif",  ".tiff", ".gif",  ".heic", ".avif", ".jxl", ".jp2"};

ImageView decode_webp(std::string_view bytes, Pixels& storage) {
  const auto* data = reinterpret_cast<const std::uint8_t*>(bytes.data());
  WebPBitstreamFeatures features{};
  if (WebPGetFeatures(data, bytes.size(), &features) != VP8_STATUS_OK)
    throw bad_input("its WebP header is damaged");
  if (features.has_animation != 0) throw bad_input("it is an animation");
  const ImageShape shape = checked_shape(features.height, features.width, 3);
  storage.resize(shape.bytes());
  if (WebPDecodeRGBInto(data, bytes.size(), storage.data(), storage.size(), 3 * shape.width) == nullptr)
    throw bad_input("its WebP data is damaged or truncated");
  return {shape, storage.data()};
}

ImageView decode_whole(std::string_view bytes, Pixels& storage) {
  if (bytes.starts_with("\x89PNG")) return decode_png(bytes, storage);
  if (bytes.starts_with("BM")) return decode_bmp(bytes, storage);
  if (bytes.starts_with("RIFF") && bytes.find("WEBP") == 8) return decode_webp(bytes, storage);
  throw bad_input("{}", bytes.empty() ? "the file is empty" : "it is not a JPEG, PNG, WebP or BMP image");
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

ImageShape checked_shape(std::int64_t height, std::int64_t width, int channels) {
  if (height < 1 || width < 1) throw bad_input("the file holds no image");
  if (height > kMaxImagePixels / width)
    throw bad_input("{}x{} is over the limit of {} pixels", width, height, kMaxImagePixels);
  return {static_cast<int>(height), static_cast<int>(width), channels};
}

}  // namespace lockstep
