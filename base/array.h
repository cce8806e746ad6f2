#pragma once

#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

namespace lockstep {

using Shape = std::vector<std::int64_t>;

enum class Element : std::uint8_t {
  kBool,
  kUint8,
  kUint16,
  kUint32,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
  kFloat8E4M3,
  kFloat8E5M2
};

std::int64_t size_of(Element type);
constexpr bool is_floating(Element type) { return type >= Element::kFloat16; }
// Returns the type's name in safetensors, such as "F32".
std::string_view name_of(Element type);
Element element_named(std::string_view name);

// Throws bad input for a negative extent or an overflow.
std::int64_t count_elements(const Shape& shape);
Shape row_major_strides(const Shape& shape);

// An array is a read-only view that needs no tensor library. It is usually in a mapped file, and unaligned.
struct Array {
  Element type = Element::kFloat32;
  Shape shape;
  Shape strides;  // in elements
  std::string_view bytes;
  std::shared_ptr<const void> owner;  // The owner keeps `bytes` alive.

  // Throws bad input unless every element lies within `bytes`.
  void check_bounds() const;

  // Writes the elements whose first index is `row`, in row-major order. T is uint8, int64, float or double.
  template <typename T>
  void read_row(std::int64_t row, T* out) const;
};

// Returns an array that owns `values`, in rows of shape `row`.
template <typename T>
Array array_of(Element type, std::vector<T> values, Shape row = {}) {
  const auto owner = std::make_shared<const std::vector<T>>(std::move(values));
  row.insert(row.begin(), std::ssize(*owner) / count_elements(row));
  return {type,
          row,
          row_major_strides(row),
          {reinterpret_cast<const char*>(owner->data()), owner->size() * sizeof(T)},
          owner};
}

}  // namespace lockstep
