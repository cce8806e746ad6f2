#include <algorithm>
#include <cstring>

#include "base/array.h"
#include "base/names.h"
#include "base/text.h"
#include "loader/points/cloud.h"

namespace lockstep {
namespace {

struct Type {
  std::string_view name;
  Element element;
};

constexpr auto kTypes = std::to_array<Type>({
    {"char", Element::kInt8},
    {"int8", Element::kInt8},
    {"uchar", Element::kUint8},
    {"uint8", Element::kUint8},
    {"short", Element::kInt16},
    {"int16", Element::kInt16},
    {"ushort", Element::kUint16},
    {"uint16", Element::kUint16},
    {"int", Element::kInt32},
    {"int32", Element::kInt32},
    {"uint", Element::kUint32},
    {"uint32", Element::kUint32},
    {"float", Element::kFloat32},
    {"float32", Element::kFloat32},
    {"double", Element::kFloat64},
    {"float64", Element::kFloat64},
});

struct Property {
  std::string name;
  Element type;
  std::size_t column;
  std::int64_t offset;
};

// Holds what the header says about the vertices, which must be the first element.
struct Header {
  std::string format;
  std::int64_t vertices = 0;
  std::vector<Property> properties;
  std::int64_t row_bytes = 0;
  int elements = 0;

  void take(const std::vector<std::string>& words) {
    if (words.size() < 3) return;
    if (words[0] == "format") format = words[1];
    if (words[0] == "element" && ++elements == 1) {
      vertices = parse_number<std::int64_t>(words[2]).value_or(-1);
      if (words[1] != "vertex" || vertices < 0) throw bad_input("expected 'element vertex' and their count");
    }
    if (words[0] == "property" && elements == 1) {
      const Element type = find_named(kTypes, "type", words[1]).element;
      properties.push_back(
          {words[2], type, properties.size(), std::exchange(row_bytes, row_bytes + size_of(type))});
    }
  }
};

double read_number(std::string_view row, const Property& property, bool big_endian) {
  std::string bytes(row.substr(property.offset, size_of(property.type)));
  if (big_endian) std::ranges::reverse(bytes);
  double number = 0;
  Array{property.type, {1}, {1}, bytes}.read_row(0, &number);
  return checked_coordinate(number);
}

std::vector<Point> read_binary(std::string_view body, const Header& header,
                               const std::vector<Property>& axes) {
  const bool big_endian = header.format == "binary_big_endian";
  if (!big_endian && header.format != "binary_little_endian") throw bad_input("its format is unknown");
  if (std::ssize(body) / header.row_bytes < header.vertices) throw bad_input("it is truncated");
  std::vector<Point> points(header.vertices);
  for (Point& point : points) {
    for (int axis = 0; axis < 3; ++axis) point[axis] = read_number(body, axes[axis], big_endian);
    body.remove_prefix(header.row_bytes);
  }
  return points;
}

}  // namespace

std::vector<Point> parse_ply(std::string_view bytes, std::string_view source) {
  const std::size_t end = bytes.find('\n', bytes.find("\nend_header") + 1);
  if (bytes.find("\nend_header") == std::string_view::npos || end == std::string_view::npos)
    throw bad_input("{}: the header has no end", source);
  Header header;
  for_each_line(bytes.substr(0, end), source,
                [&](std::string_view line) { header.take(split(line, " \t")); });
  std::vector<Property> axes;
  for (const char* name : {"x", "y", "z"}) {
    const auto found = std::ranges::find(header.properties, name, &Property::name);
    if (found == header.properties.end()) throw bad_input("{}: its vertices have no {}", source, name);
    axes.push_back(*found);
  }

  if (header.format != "ascii") {
    try {
      return read_binary(bytes.substr(end + 1), header, axes);
    } catch (const Error& error) {
      throw bad_input("{}: {}", source, error.what());
    }
  }
  std::vector<Point> points;
  for_each_line(bytes, source, [&](std::string_view line) {  // Starting at the top keeps the line numbers.
    if (line.data() <= &bytes[end] || std::ssize(points) == header.vertices || trim(line).empty()) return;
    const std::vector<std::string> cells = split(line, " \t");
    if (cells.size() != header.properties.size())
      throw bad_input("expected {} numbers, not {}", header.properties.size(), cells.size());
    Point& point = points.emplace_back();
    for (int axis = 0; axis < 3; ++axis) point[axis] = parse_coordinate(cells[axes[axis].column]);
  });
  if (std::ssize(points) < header.vertices) throw bad_input("{} is truncated", source);
  return points;
}

}  // namespace lockstep
