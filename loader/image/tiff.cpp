#include <tiffio.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <memory>
#include <string>

#include "base/error.h"
#include "loader/image/decode.h"
#include "loader/image/orientation.h"

namespace lockstep {
namespace {

constexpr tmsize_t kLargestTiffAllocation = 8 * kMaxImagePixels;

// Presents a file in memory to libtiff's callbacks.
struct TiffStream {
  std::string_view bytes;
  toff_t position = 0;
  std::string error;  // Only the first error is kept.

  static TiffStream& of(void* handle) { return *static_cast<TiffStream*>(handle); }
  static toff_t size(thandle_t handle) { return of(handle).bytes.size(); }
  static tmsize_t read(thandle_t handle, void* out, tmsize_t wanted) {
    TiffStream& stream = of(handle);
    const std::size_t count =
        stream.bytes.copy(static_cast<char*>(out), wanted, std::min(stream.position, size(handle)));
    stream.position += count;
    return static_cast<tmsize_t>(count);
  }
  static toff_t seek(thandle_t handle, toff_t offset, int whence) {
    toff_t& position = of(handle).position;
    return position = offset + (whence == SEEK_CUR ? position : whence == SEEK_END ? size(handle) : 0);
  }
  static int keep_error(TIFF* /*tiff*/, void* handle, const char* /*module*/, const char* format,
                        va_list values) {
    std::array<char, 256> text{};
    std::vsnprintf(text.data(), text.size(), format, values);
    if (of(handle).error.empty()) of(handle).error = text.data();
    return 1;
  }

  std::unique_ptr<TIFF, decltype(&TIFFClose)> open() {
    const std::unique_ptr<TIFFOpenOptions, decltype(&TIFFOpenOptionsFree)> options(TIFFOpenOptionsAlloc(),
                                                                                   TIFFOpenOptionsFree);
    TIFFOpenOptionsSetMaxSingleMemAlloc(options.get(), kLargestTiffAllocation);
    TIFFOpenOptionsSetErrorHandlerExtR(options.get(), keep_error, this);
    // libtiff's warnings are about unknown tags, so they are ignored.
    TIFFOpenOptionsSetWarningHandlerExtR(
        options.get(), [](TIFF*, void*, const char*, const char*, va_list) { return 1; }, nullptr);
    return {TIFFClientOpenExt(
                "the file", "rm", this, read, read, seek, [](thandle_t) { return 0; }, size, nullptr, nullptr,
                options.get()),
            TIFFClose};
  }
};

template <typename T>
T tiff_field(TIFF* tiff, std::uint32_t tag) {
  T value = 0;
  TIFFGetFieldDefaulted(tiff, tag, &value);
  return value;
}

// libtiff multiplies the colours by alpha, unless it is told that this has been done.
void keep_colours_under_alpha(TIFF* tiff) {
  std::uint16_t count = 0;
  const std::uint16_t* kinds = nullptr;
  TIFFGetFieldDefaulted(tiff, TIFFTAG_EXTRASAMPLES, &count, &kinds);
  const std::vector<std::uint16_t> associated(count, EXTRASAMPLE_ASSOCALPHA);
  if (count > 0) TIFFSetField(tiff, TIFFTAG_EXTRASAMPLES, count, associated.data());
}

}  // namespace

ImageView decode_tiff(std::string_view bytes, Pixels& storage) {
  TiffStream stream{bytes};
  const auto tiff = stream.open();
  if (!tiff) throw bad_input("its TIFF header is damaged: {}", stream.error);
  const ImageShape shape = checked_shape(tiff_field<std::uint32_t>(tiff.get(), TIFFTAG_IMAGELENGTH),
                                         tiff_field<std::uint32_t>(tiff.get(), TIFFTAG_IMAGEWIDTH), 3);
  if (tiff_field<std::uint16_t>(tiff.get(), TIFFTAG_SAMPLEFORMAT) != SAMPLEFORMAT_UINT)
    throw bad_input("its pixels are signed or real numbers; save such data as an array");
  keep_colours_under_alpha(tiff.get());
  // The orientation is applied here, since libtiff would mirror the image but not rotate it.
  const int orientation = tiff_field<std::uint16_t>(tiff.get(), TIFFTAG_ORIENTATION);
  TIFFSetField(tiff.get(), TIFFTAG_ORIENTATION, ORIENTATION_TOPLEFT);

  std::vector<std::uint32_t> raster(shape.bytes() / 3);
  if (TIFFReadRGBAImageOriented(tiff.get(), shape.width, shape.height, raster.data(), ORIENTATION_TOPLEFT,
                                /*stop_on_error=*/1) == 0)
    throw bad_input("its TIFF data can't be read: {}", stream.error);
  const auto* rgba = reinterpret_cast<const std::uint8_t*>(raster.data());
  Pixels stored;
  ImageView image = orientation == ORIENTATION_TOPLEFT
                        ? without_alpha(shape, rgba, storage)
                        : turn_upright(without_alpha(shape, rgba, stored), orientation, storage);
  image.had_16_bits = tiff_field<std::uint16_t>(tiff.get(), TIFFTAG_BITSPERSAMPLE) == 16;
  return image;
}

}  // namespace lockstep
