#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>

#include "base/error.h"
#include "loader/image/decode.h"

namespace lockstep {
namespace {

constexpr std::size_t kFileHeaderBytes = 14;
constexpr std::size_t kCoreHeaderBytes = 12;  // OS/2's header has 16-bit sizes and 3-byte colours.
constexpr std::size_t kMasksAt = 54;
constexpr std::uint32_t kUncompressed = 0;
constexpr std::uint32_t kRuns8 = 1;
constexpr std::uint32_t kRuns4 = 2;
constexpr std::uint32_t kBitFields = 3;

using Masks = std::array<std::uint32_t, 3>;  // [red, green, blue]

std::uint32_t number_at(std::string_view bytes, std::size_t at, std::size_t size) {
  if (at + size > bytes.size()) throw bad_input("it is truncated");
  std::uint32_t value = 0;
  std::memcpy(&value, bytes.data() + at, size);
  return value;
}

Masks masks_of(std::string_view bytes, std::uint32_t compression, std::size_t bits) {
  if (compression == kUncompressed || compression == kRuns8 || compression == kRuns4)
    return bits == 16 ? Masks{0x7c00, 0x03e0, 0x001f} : Masks{0xff0000, 0xff00, 0xff};
  if (compression != kBitFields)
    throw bad_input("its BMP compression, number {}, is not supported; save it as PNG", compression);
  Masks masks{};
  for (std::size_t c = 0; c < masks.size(); ++c) {
    masks[c] = number_at(bytes, kMasksAt + (4 * c), 4);
    if (masks[c] == 0) throw bad_input("a colour mask is empty");
  }
  return masks;
}

// Decodes run-length coding into a palette index for each pixel, in the stored order of the rows.
Pixels unpack_runs(std::string_view runs, std::size_t bits, ImageShape shape) {
  const std::size_t width = shape.width;
  const std::size_t height = shape.height;
  Pixels indexes(width * height);
  std::size_t at = 0;
  std::size_t x = 0;
  std::size_t y = 0;
  const auto next = [&] { return number_at(runs, at++, 1); };
  const auto put = [&](std::uint32_t byte, std::size_t i) {
    if (x < width) indexes[(y * width) + x++] = bits == 8 ? byte : i % 2 == 0 ? byte >> 4 : byte & 0xf;
  };
  while (y < height && (y + 1 < height || x < width)) {
    const std::uint32_t count = next();
    const std::uint32_t code = next();
    if (count > 0) {
      for (std::size_t i = 0; i < count; ++i) put(code, i);
    } else if (code == 0) {  // The row ends.
      x = 0;
      ++y;
    } else if (code == 1) {  // The image ends.
      break;
    } else if (code == 2) {  // The position jumps by the next two bytes.
      x += next();
      y += next();
    } else {  // `code` literal pixels follow, padded to 16 bits.
      for (std::size_t i = 0; i < code; ++i) put(number_at(runs, at + (i * bits / 8), 1), i);
      at += ((code * bits) + 15) / 16 * 2;
    }
  }
  return indexes;
}

bool is_in_runs(std::uint32_t compression, std::size_t bits) {
  if (compression != kRuns8 && compression != kRuns4) return false;
  if (bits != (compression == kRuns8 ? 8U : 4U)) throw bad_input("its runs have {} bits per pixel", bits);
  return true;
}

std::size_t packed_index(std::string_view bytes, std::size_t row, std::size_t x, std::size_t bits) {
  return number_at(bytes, row + (x * bits / 8), 1) >> (8 - bits - (x * bits % 8)) & ((1U << bits) - 1);
}

std::size_t bits_per_pixel(std::string_view bytes, bool core) {
  const std::size_t bits = number_at(bytes, core ? 24 : 28, 2);
  if (bits != 24 && (!std::has_single_bit(bits) || bits > 32))
    throw bad_input("it has {} bits per pixel", bits);
  return bits;
}

}  // namespace

ImageView decode_bmp(std::string_view bytes, Pixels& storage) {
  const std::size_t pixels_at = number_at(bytes, 10, 4);
  const std::size_t header_bytes = number_at(bytes, kFileHeaderBytes, 4);
  const bool core = header_bytes == kCoreHeaderBytes;
  const std::int64_t width = static_cast<std::int32_t>(number_at(bytes, 18, core ? 2 : 4));
  const std::int64_t signed_height =
      static_cast<std::int32_t>(core ? number_at(bytes, 20, 2) : number_at(bytes, 22, 4));
  const std::size_t bits = bits_per_pixel(bytes, core);
  const std::uint32_t compression = core ? kUncompressed : number_at(bytes, 30, 4);
  const Masks masks = masks_of(bytes, compression, bits);
  const ImageShape shape = checked_shape(std::abs(signed_height), width, 3);

  const bool in_runs = is_in_runs(compression, bits);
  const std::size_t pitch = in_runs ? width : ((width * bits) + 31) / 32 * 4;
  if (pixels_at + (in_runs ? 0 : pitch * shape.height) > bytes.size()) throw bad_input("it is truncated");
  const Pixels unpacked = in_runs ? unpack_runs(bytes.substr(pixels_at), bits, shape) : Pixels();
  const std::size_t palette_at = kFileHeaderBytes + header_bytes;
  const std::size_t palette_stride = core ? 3 : 4;
  const auto colour_at = [&](std::size_t row, std::size_t x) {
    if (bits > 8) return number_at(bytes, row + (x * bits / 8), bits / 8);
    const std::size_t index = in_runs ? unpacked[row - pixels_at + x] : packed_index(bytes, row, x, bits);
    if (palette_at + ((index + 1) * palette_stride) > pixels_at)
      throw bad_input("a pixel is outside its palette");
    return number_at(bytes, palette_at + (index * palette_stride), 3);
  };

  storage.resize(shape.bytes());
  std::uint8_t* out = storage.data();
  for (std::int64_t y = 0; y < shape.height; ++y) {
    const std::size_t row = pixels_at + (pitch * (signed_height < 0 ? y : shape.height - 1 - y));
    for (std::int64_t x = 0; x < width; ++x) {
      const std::uint64_t colour = colour_at(row, x);
      for (const std::uint32_t mask : masks) *out++ = (colour & mask) * 255 / mask;
    }
  }
  return {shape, storage.data()};
}

}  // namespace lockstep
