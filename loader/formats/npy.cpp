#include "loader/formats/npy.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::size_t kLengthAt = 8;

constexpr std::array<std::pair<std::string_view, Element>, 11> kTypes{{{"b1", Element::kBool},
                                                                       {"u1", Element::kUint8},
                                                                       {"u2", Element::kUint16},
                                                                       {"u4", Element::kUint32},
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

Element parse_type(std::string_view text) {
  if (text.starts_with('[')) throw bad_input("it holds records; save each field as an array of its own");
  const std::string_view code = text.substr(0, text.find_first_of("'\"", 1)).substr(text.empty() ? 0 : 1);
  if (code == "|O")
    throw bad_input("it holds Python objects, which are never unpickled; save an array of numbers");
  for (const auto& [name, type] : kTypes) {
    if (code.size() == 3 && code[0] != '>' && code.ends_with(name)) return type;
  }
  throw bad_input("its type '{}' is not supported; convert it with astype('float32') or astype('int64')",
                  code);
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

}  // namespace

Array read_npy(const SharedBytes& file) {
  const std::string_view bytes = file.view;
  if (!bytes.starts_with(kMagic) || bytes.size() < kLengthAt + 4) throw bad_input("it is not a .npy file");
  const std::size_t length_bytes = bytes[kMagic.size()] == 1 ? 2 : 4;
  std::size_t length = 0;
  std::memcpy(&length, bytes.data() + kLengthAt, length_bytes);
  const std::size_t data_at = kLengthAt + length_bytes + length;
  if (data_at > bytes.size()) throw bad_input("it is truncated");
  const std::string_view header = bytes.substr(data_at - length, length);

  Array array{parse_type(text_after(header, "descr")),
              parse_shape(text_after(header, "shape")),
              {},
              bytes.substr(data_at),
              file.owner};
  if (text_after(header, "fortran_order").starts_with("True")) {
    array.strides = row_major_strides({array.shape.rbegin(), array.shape.rend()});
    std::ranges::reverse(array.strides);
  } else {
    array.strides = row_major_strides(array.shape);
  }
  array.check_bounds();
  if (std::ssize(array.bytes) > count_elements(array.shape) * size_of(array.type))
    throw bad_input("it has bytes after its array");
  return array;
}

}  // namespace lockstep
