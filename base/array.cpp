#include "base/array.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/names.h"

namespace lockstep {
namespace {

static_assert(std::endian::native == std::endian::little, "arrays are stored as they lie in memory");

constexpr std::size_t kMaxRank = 32;
constexpr std::int64_t kMaxElements = std::int64_t{1} << 56;  // This keeps a size in bytes from overflowing.

struct Traits {
  std::string_view name;
  std::int64_t bytes;
};
// The entries are in the order of Element.
constexpr std::array<Traits, 14> kTraits{{{"BOOL", 1},
                                          {"U8", 1},
                                          {"U16", 2},
                                          {"U32", 4},
                                          {"I8", 1},
                                          {"I16", 2},
                                          {"I32", 4},
                                          {"I64", 8},
                                          {"F16", 2},
                                          {"BF16", 2},
                                          {"F32", 4},
                                          {"F64", 8},
                                          {"F8_E4M3", 1},
                                          {"F8_E5M2", 1}}};

struct Half {
  std::uint16_t bits;

  explicit operator float() const {
    const int exponent = bits >> 10 & 0x1f;
    const auto fraction = static_cast<float>(bits & 0x3ff);
    float magnitude = std::ldexp(exponent == 0 ? 2 * fraction : 1024 + fraction, exponent - 25);
    if (exponent == 0x1f) magnitude = fraction == 0 ? INFINITY : NAN;
    return bits >> 15 == 0 ? magnitude : -magnitude;
  }
};

struct BrainHalf {
  std::uint16_t bits;

  explicit operator float() const { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
};

// E4M3 has no infinity, and one NaN of each sign.
struct Float8E4M3 {
  std::uint8_t bits;

  explicit operator float() const {
    const auto half = static_cast<std::uint16_t>((bits & 0x80) << 8 | (bits & 0x7f) << 7);
    return (bits & 0x7f) == 0x7f ? NAN : 256 * static_cast<float>(Half{half});
  }
};

struct Float8E5M2 {
  std::uint8_t bits;

  explicit operator float() const { return static_cast<float>(Half{static_cast<std::uint16_t>(bits << 8)}); }
};

template <typename Stored, typename T>
T* convert(const Array& array, std::size_t dimension, const char* first, T* out) {
  if (dimension == array.shape.size()) {
    Stored value{};
    std::memcpy(&value, first, sizeof value);
    using Number = std::conditional_t<std::is_class_v<Stored>, float, Stored>;
    *out =
        static_cast<T>(static_cast<Number>(value));  // NOLINT(bugprone-signed-char-misuse): int8 is a number
    return out + 1;
  }
  const std::int64_t extent = array.shape[dimension];
  if (std::is_same_v<Stored, T> && dimension + 1 == array.shape.size() && array.strides[dimension] == 1) {
    std::memcpy(out, first, extent * sizeof(T));
    return out + extent;
  }
  for (std::int64_t i = 0; i < extent; ++i)
    out = convert<Stored>(array, dimension + 1, first + (i * array.strides[dimension] * sizeof(Stored)), out);
  return out;
}

}  // namespace

std::int64_t size_of(Element type) { return kTraits[static_cast<int>(type)].bytes; }
std::string_view name_of(Element type) { return kTraits[static_cast<int>(type)].name; }
Element element_named(std::string_view name) {
  return static_cast<Element>(&find_named(kTraits, "dtype", name) - kTraits.data());
}

std::int64_t count_elements(const Shape& shape) {
  if (shape.size() > kMaxRank) throw bad_input("a shape has more than {} dimensions", kMaxRank);
  std::int64_t span = 1;  // Empty dimensions count as 1 here, as they do in strides.
  for (const std::int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(span, std::max<std::int64_t>(extent, 1), &span) ||
        span > kMaxElements)
      throw bad_input("{} is an impossible shape", shape);
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : span;
}

Shape row_major_strides(const Shape& shape) {
  count_elements(shape);
  Shape strides(shape.size(), 1);
  for (std::size_t i = shape.size(); i > 1; --i)
    strides[i - 2] = strides[i - 1] * std::max<std::int64_t>(shape[i - 1], 1);
  return strides;
}

void Array::check_bounds() const {
  if (strides.size() != shape.size()) throw bad_input("its strides do not fit its shape");
  if (count_elements(shape) == 0) return;
  std::int64_t room = std::ssize(bytes) / size_of(type);
  for (std::size_t i = 0; i < shape.size() && room > 0; ++i) {
    std::int64_t reach = 0;
    if (strides[i] < 0 || __builtin_mul_overflow(shape[i] - 1, strides[i], &reach))
      throw bad_input("its strides are impossible");
    room -= reach;
  }
  if (room <= 0) throw bad_input("it is truncated");
}

template <typename T>
void Array::read_row(std::int64_t row, T* out) const {
  const auto from = [&]<typename Stored>(Stored /*type*/) {
    convert<Stored>(*this, 1, bytes.data() + (row * strides[0] * sizeof(Stored)), out);
  };
  switch (type) {
    case Element::kBool:
    case Element::kUint8: return from(std::uint8_t{});
    case Element::kUint16: return from(std::uint16_t{});
    case Element::kUint32: return from(std::uint32_t{});
    case Element::kInt8: return from(std::int8_t{});
    case Element::kInt16: return from(std::int16_t{});
    case Element::kInt32: return from(std::int32_t{});
    case Element::kInt64: return from(std::int64_t{});
    case Element::kFloat16: return from(Half{});
    case Element::kBFloat16: return from(BrainHalf{});
    case Element::kFloat32: return from(float{});
    case Element::kFloat64: return from(double{});
    case Element::kFloat8E4M3: return from(Float8E4M3{});
    case Element::kFloat8E5M2: return from(Float8E5M2{});
  }
}

template void Array::read_row(std::int64_t, std::uint8_t*) const;
template void Array::read_row(std::int64_t, std::int64_t*) const;
template void Array::read_row(std::int64_t, float*) const;
template void Array::read_row(std::int64_t, double*) const;

}  // namespace lockstep
