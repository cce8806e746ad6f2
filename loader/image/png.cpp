#include <png.h>

#include <cstring>
#include <memory>

#include "base/error.h"
#include "loader/image/decode.h"

namespace lockstep {
namespace {

// libpng's error handler must not return, so this one throws an exception through its frames.
[[noreturn]] void throw_message(png_structp /*png*/, const char* message) { throw bad_input("{}", message); }

// Warnings are about colour profiles and text, not pixels.
void ignore_warning(png_structp /*png*/, const char* /*message*/) {}

void take_bytes(png_structp png, png_bytep out, std::size_t count) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
  if (count > rest.size()) throw bad_input("it is truncated");
  std::memcpy(out, rest.data(), count);
  rest.remove_prefix(count);
}

struct Reader {
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, throw_message, ignore_warning);
  png_infop info = png_create_info_struct(png);

  Reader() = default;
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() { png_destroy_read_struct(&png, &info, nullptr); }
};

}  // namespace

ImageView decode_png(std::string_view bytes, Pixels& storage) {
  const Reader reader;
  if (reader.info == nullptr) throw std::bad_alloc();
  png_set_read_fn(reader.png, &bytes, take_bytes);
  png_read_info(reader.png, reader.info);
  const bool coloured = (png_get_color_type(reader.png, reader.info) & PNG_COLOR_MASK_COLOR) != 0;
  const ImageShape shape = checked_shape(png_get_image_height(reader.png, reader.info),
                                         png_get_image_width(reader.png, reader.info), coloured ? 3 : 1);
  const bool has_16_bits = png_get_bit_depth(reader.png, reader.info) == 16;
  png_set_expand(reader.png);
  png_set_strip_16(reader.png);
  png_set_strip_alpha(reader.png);
  png_set_interlace_handling(reader.png);
  png_read_update_info(reader.png, reader.info);

  const std::size_t pitch = png_get_rowbytes(reader.png, reader.info);
  if (pitch * shape.height != shape.bytes()) throw bad_input("its colour type is not supported");
  storage.resize(shape.bytes());
  std::vector<png_bytep> rows(shape.height);
  for (std::size_t y = 0; y < rows.size(); ++y) rows[y] = &storage[y * pitch];
  png_read_image(reader.png, rows.data());
  return {shape, storage.data(), has_16_bits};
}

std::string encode_png(ImageView image) {
  png_image png{.version = PNG_IMAGE_VERSION,
                .width = static_cast<png_uint_32>(image.shape.width),
                .height = static_cast<png_uint_32>(image.shape.height),
                .format = image.shape.channels == 3 ? PNG_FORMAT_RGB : PNG_FORMAT_GRAY};
  png_alloc_size_t size = PNG_IMAGE_PNG_SIZE_MAX(png);
  std::string bytes(size, '\0');
  if (png_image_write_to_memory(&png, bytes.data(), &size, 0, image.pixels, 0, nullptr) == 0)
    throw failure("cannot encode a PNG image: {}", png.message);
  bytes.resize(size);
  return bytes;
}

}  // namespace lockstep
