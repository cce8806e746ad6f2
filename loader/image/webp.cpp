#include <webp/decode.h>
#include <webp/demux.h>

#include <memory>

#include "base/error.h"
#include "loader/image/decode.h"

namespace lockstep {
namespace {

ImageView first_frame(const WebPData& file, ImageShape shape, Pixels& storage) {
  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> decoder(
      WebPAnimDecoderNew(&file, nullptr), WebPAnimDecoderDelete);
  std::uint8_t* rgba = nullptr;
  int time = 0;
  if (!decoder || WebPAnimDecoderGetNext(decoder.get(), &rgba, &time) == 0)
    throw bad_input("its WebP animation is damaged or truncated");
  return without_alpha(shape, rgba, storage);
}

}  // namespace

ImageView decode_webp(std::string_view bytes, Pixels& storage) {
  const WebPData file{reinterpret_cast<const std::uint8_t*>(bytes.data()), bytes.size()};
  WebPBitstreamFeatures features{};
  if (WebPGetFeatures(file.bytes, file.size, &features) != VP8_STATUS_OK)
    throw bad_input("its WebP header is damaged");
  const ImageShape shape = checked_shape(features.height, features.width, 3);
  if (features.has_animation != 0) return first_frame(file, shape, storage);
  storage.resize(shape.bytes());
  if (WebPDecodeRGBInto(file.bytes, file.size, storage.data(), storage.size(), 3 * shape.width) == nullptr)
    throw bad_input("its WebP data is damaged or truncated");
  return {shape, storage.data()};
}

}  // namespace lockstep
