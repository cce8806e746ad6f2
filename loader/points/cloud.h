#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

// These functions parse one shape's files. They throw bad input that names `source`, and the line if any.
namespace lockstep {

constexpr std::size_t kMaxCloudBytes = std::size_t{256} << 20;

using Point = std::array<double, 3>;

struct Cloud {
  std::vector<Point> points;
  std::vector<std::array<std::int64_t, 3>> triangles;  // Only an OFF mesh has triangles.
};

// Parses PLY, OFF, or text with a point on each line, recognised by content. The result is never empty.
Cloud parse_cloud(std::string bytes, std::string_view source, const std::string& encoding = "");

// Parses a part number on each line. The file counts from 1, and the result from 0.
std::vector<std::int32_t> parse_parts(std::string bytes, std::string_view source,
                                      const std::string& encoding = "");

// Returns the vertices of an ASCII or binary PLY file.
std::vector<Point> parse_ply(std::string_view bytes, std::string_view source);

// Throws bad input unless `value` is a finite number that fits in a float.
double checked_coordinate(double value);
double parse_coordinate(const std::string& cell);

}  // namespace lockstep
