#include "loader/formats/npy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::size_t kLengthAt = 8;

constexpr std::array<std::pair<std::string_view, Element>, 12> kTypes{{{"b1", Element::kBool},
                                                                       {"u1", Element::kUint8},
                                                                       {"u2", Element::kUint16},
                                                                       {"u4", Element::kUint32},
                                                                       {"u8", Element::kInt64},
                                                                       {"i1", Element::kInt8},
                                                                       {"i2", Element::kInt16},
                                                                       {"i4", Element::kInt32},
                                                                       {"i8", Element::kInt64},
                                                                       {"f2", Element::kFloat16},
                                                                       {"f4", Element::kFloat32},
                                                                       {"f8", Element::kFloat64}}};

// The header is a Python dictionary with three keys.
std::string_view text_after(std::string_view header, std::string_view key) {
  const std::size_t colon = header.find(':', header.find(key));
  if (colon == std::string_view::npos) throw bad_input("its header has no {}", key);
  return trim(header.substr(colon + 1));
}

// Returns the type code, which gives the byte order, the kind and the size, as in "<f4".
std::string_view parse_code(std::string_view text) {
  if (text.starts_with('[')) throw bad_input("it holds records; save each field as an array of its own");
  const std::string_view code = text.substr(0, text.find_first_of("'\"", 1)).substr(text.empty() ? 0 : 1);
  if (code == "|O")
    throw bad_input(
        "it holds Python objects, which are never unpickled; save numbers, or strings with astype(str)");
  return code;
}

Element element_of_code(std::string_view code) {
  for (const auto& [name, type] : kTypes) {
    if (code.size() == 3 && code.ends_with(name)) return type;
  }
  throw bad_input("its type '{}' is not supported; convert it with astype('float32') or astype('int64')",
                  code);
}

void swap_bytes(Array& array) {
  const auto swapped = std::make_shared<std::string>(array.bytes);
  for (auto element = swapped->begin(); element != swapped->end(); element += size_of(array.type))
    std::reverse(element, element + size_of(array.type));
  array.bytes = *swapped;
  array.owner = swapped;
}

Shape parse_shape(std::string_view text) {
  Shape shape;
  for (const std::string& word : split(text.substr(0, text.find(')')), "(,L")) {
    const auto extent = parse_number<std::int64_t>(word);
    if (!extent) throw bad_input("its shape is damaged");
    shape.push_back(*extent);
  }
  return shape;
}

struct NpyParts {
  std::string_view header;
  std::string_view body;
};

NpyParts npy_parts(std::string_view bytes) {
  if (!bytes.starts_with(kMagic) || bytes.size() < kLengthAt + 4) throw bad_input("it is not a .npy file");
  const std::size_t length_bytes = bytes[kMagic.size()] == 1 ? 2 : 4;
  std::size_t length = 0;
  std::memcpy(&length, bytes.data() + kLengthAt, length_bytes);
  const std::size_t data_at = kLengthAt + length_bytes + length;
  if (data_at > bytes.size()) throw bad_input("it is truncated");
  return {bytes.substr(data_at - length, length), bytes.substr(data_at)};
}

}  // namespace

std::optional<std::vector<std::string>> read_npy_texts(const SharedBytes& file) {
  const auto [header, body] = npy_parts(file.view);
  const std::string_view code = parse_code(text_after(header, "descr"));
  if (code.size() < 3 || (code[1] != 'U' && code[1] != 'S')) return std::nullopt;
  const Shape shape = parse_shape(text_after(header, "shape"));
  if (shape.empty() || shape[0] == 0 || count_elements(shape) != shape[0])
    throw bad_input("it holds strings, but not one for each sample");
  const std::size_t width =
      std::size_t{parse_number<std::uint32_t>(code.substr(2)).value_or(0)} * (code[1] == 'U' ? 4 : 1);
  if (width == 0 || body.size() % width != 0 || std::cmp_not_equal(body.size() / width, shape[0]))
    throw bad_input("it is truncated");

  std::vector<std::string> texts;
  for (std::size_t at = 0; at < body.size(); at += width) {
    std::string text(body.substr(at, width));
    if (code[1] == 'U') text = to_utf8(text, code[0] == '>' ? "UTF-32BE" : "UTF-32LE", "a string");
    texts.emplace_back(trim(std::string_view(text).substr(0, text.find('\0'))));  // NumPy pads with zeros.
  }
  return texts;
}

Array read_npy(const SharedBytes& file) {
  const auto [header, body] = npy_parts(file.view);
  const std::string_view code = parse_code(text_after(header, "descr"));
  Array array{element_of_code(code), parse_shape(text_after(header, "shape")), {}, body, file.owner};
  if (text_after(header, "fortran_order").starts_with("True")) {
    array.strides = row_major_strides({array.shape.rbegin(), array.shape.rend()});
    std::ranges::reverse(array.strides);
  } else {
    array.strides = row_major_strides(array.shape);
  }
  array.check_bounds();
  if (std::ssize(array.bytes) > count_elements(array.shape) * size_of(array.type))
    throw bad_input("it has bytes after its array");
  if (code[0] == '>') swap_bytes(array);
  return array;
}

}  // namespace lockstep
