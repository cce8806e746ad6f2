#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/text.h"
#include "loader/image/decode.h"

// Netpbm's formats: P1 to P3 are a bitmap, grey and RGB in decimal text, and P4 to P6 the same in binary.
namespace lockstep {
namespace {

// Removes the next number, of at most `digits` digits, from `rest` and returns it.
std::int64_t take_decimal(std::string_view& rest, std::size_t digits = 10) {
  while (true) {
    rest.remove_prefix(std::min(rest.find_first_not_of(" \t\r\n\v\f"), rest.size()));
    if (!rest.starts_with('#')) break;
    rest.remove_prefix(std::min(rest.find_first_of("\r\n"), rest.size()));
  }
  const std::string_view word = rest.substr(0, std::min(rest.find_first_not_of("0123456789"), digits));
  const auto number = parse_number<std::int64_t>(word);
  if (!number) throw bad_input("it is truncated, or has text where a number should be");
  rest.remove_prefix(word.size());
  return *number;
}

}  // namespace

ImageView decode_pnm(std::string_view bytes, Pixels& storage) {
  const int kind = bytes[1] - '1';
  const bool binary = kind >= 3;
  const bool bitmap = kind % 3 == 0;
  std::string_view rest = bytes.substr(2);
  const std::int64_t width = take_decimal(rest);
  const ImageShape shape = checked_shape(take_decimal(rest), width, kind % 3 == 2 ? 3 : 1);
  const std::int64_t white = bitmap ? 1 : take_decimal(rest);
  if (white < 1 || white > 0xffff) throw bad_input("its largest value is {}", white);

  const std::size_t pitch = (width + 7) / 8;  // in bytes per row of a binary bitmap
  const std::size_t depth = binary && white > 0xff ? 2 : 1;
  if (rest.size() <= (binary && bitmap ? pitch * shape.height : depth * shape.bytes()))
    throw bad_input("it is truncated");
  const auto* body = reinterpret_cast<const std::uint8_t*>(rest.data()) + 1;
  const auto value_at = [&](std::size_t i) -> std::int64_t {
    if (!binary) return take_decimal(rest, bitmap ? 1 : 5);
    if (bitmap) return body[(i / width * pitch) + (i % width / 8)] >> (7 - (i % width % 8)) & 1;
    return depth == 1 ? body[i] : body[2 * i] << 8 | body[(2 * i) + 1];
  };
  storage.resize(shape.bytes());
  for (std::size_t i = 0; i < storage.size(); ++i) {
    const double share = static_cast<double>(std::min(value_at(i), white)) / static_cast<double>(white);
    storage[i] = std::lrint(255 * (bitmap ? 1 - share : share));
  }
  return {shape, storage.data(), white > 0xff};
}

}  // namespace lockstep
