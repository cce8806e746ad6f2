#include "loader/points/cloud.h"

#include <cmath>
#include <limits>
#include <optional>

#include "base/error.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr std::int32_t kMaxParts = 1024;  // per category

// A comment's # needs a space or the line's end after it, so that a spreadsheet's #DIV/0! is not one.
std::vector<std::string> cells_of(std::string_view line) {
  return trim(line) == "#" ? std::vector<std::string>() : split(line.substr(0, line.find("# ")), " \t,;\"");
}

// Columns after the third are normals or colours, and are ignored.
Point point_of(const std::vector<std::string>& cells) {
  if (cells.size() < 3) throw bad_input("expected x, y and z, not {}", count_of(std::ssize(cells), "number"));
  return {parse_coordinate(cells[0]), parse_coordinate(cells[1]), parse_coordinate(cells[2])};
}

std::int64_t whole_below(const std::string& cell, std::int64_t bound, std::string_view what) {
  const std::int64_t number = parse_number<std::int64_t>(cell).value_or(-1);
  if (number < 0 || number >= bound) throw bad_input("expected {} below {}, not '{}'", what, bound, cell);
  return number;
}

void add_polygon(const std::vector<std::string>& cells, Cloud& mesh) {
  const std::int64_t corners = whole_below(cells[0], std::ssize(cells), "a count of corners");
  const auto corner = [&](std::int64_t i) {
    return whole_below(cells[1 + i], std::ssize(mesh.points), "a vertex");
  };
  for (std::int64_t i = 2; i < corners; ++i) mesh.triangles.push_back({corner(0), corner(i - 1), corner(i)});
}

// `text` starts after the word OFF, which many of ModelNet's files follow with the counts on the same line.
Cloud parse_off(std::string_view text, std::string_view source) {
  Cloud mesh;
  std::int64_t vertices = -1;
  std::int64_t faces = 0;
  for_each_line(text, source, [&](std::string_view line) {
    const std::vector<std::string> cells = cells_of(line);
    if (cells.empty()) return;
    if (vertices < 0) {
      if (cells.size() < 2) throw bad_input("expected the counts of vertices and faces");
      vertices = whole_below(cells[0], kMaxCloudBytes, "a count");
      faces = whole_below(cells[1], kMaxCloudBytes, "a count");
    } else if (std::ssize(mesh.points) < vertices) {
      mesh.points.push_back(point_of(cells));
    } else {
      if (faces-- == 0) throw bad_input("there are more lines than the counts promise");
      add_polygon(cells, mesh);
    }
  });
  if (std::ssize(mesh.points) < vertices || faces > 0) throw bad_input("{} is truncated", source);
  return mesh;
}

Cloud parse_text(const std::string& text, std::string_view source) {
  if (text.starts_with("OFF")) return parse_off(std::string_view(text).substr(3), source);
  Cloud cloud;
  std::size_t width = 0;
  for_each_line(text, source, [&](std::string_view line) {
    const std::vector<std::string> cells = cells_of(line);
    if (cells.empty() || (cloud.points.empty() && to_lower(cells[0]) == "x")) return;
    if (line.find(',') != std::string_view::npos && split(line, ",").size() != cells.size())
      throw bad_input("it has decimal commas; write 0.5, not 0,5");
    cloud.points.push_back(point_of(cells));
    if (width != 0 && cells.size() != width)
      throw bad_input("expected {} numbers, not {}", width, cells.size());
    width = cells.size();
  });
  return cloud;
}

}  // namespace

double checked_coordinate(double value) {
  if (std::isnan(value) || std::abs(value) > std::numeric_limits<float>::max())
    throw bad_input("{} is no coordinate", value);
  return value;
}

double parse_coordinate(const std::string& cell) {
  const auto number = parse_number<double>(cell);
  if (!number) throw bad_input("expected a number, not '{}'", cell);
  return checked_coordinate(*number);
}

Cloud parse_cloud(std::string bytes, std::string_view source, const std::string& encoding) {
  const bool binary = bytes.starts_with("ply") && bytes.find("format binary") != std::string::npos;
  if (!binary) bytes = decode_text(std::move(bytes), source, encoding);
  Cloud cloud = bytes.starts_with("ply") ? Cloud{parse_ply(bytes, source)} : parse_text(bytes, source);
  if (cloud.points.empty()) throw bad_input("{} holds no points", source);
  return cloud;
}

std::vector<std::int32_t> parse_parts(std::string bytes, std::string_view source,
                                      const std::string& encoding) {
  std::vector<std::int32_t> parts;
  for_each_line(decode_text(std::move(bytes), source, encoding), source, [&](std::string_view line) {
    if (trim(line).empty()) return;
    const double part = parse_number<double>(trim(line)).value_or(0);  // NumPy writes 1 as 1.000e+00.
    if (part != std::floor(part) || part < 1 || part > kMaxParts)
      throw bad_input("expected a part's number from 1 to {}, not '{}'", kMaxParts, trim(line));
    parts.push_back(static_cast<std::int32_t>(part) - 1);
  });
  return parts;
}

}  // namespace lockstep
