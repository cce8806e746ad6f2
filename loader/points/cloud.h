#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

// The files of one shape. Each parser throws bad input that names `source`, and the line where there is one.
namespace lockstep {

constexpr std::size_t kMaxCloudBytes = std::size_t{256} << 20;

using Point = std::array<double, 3>;

struct Cloud {
  std::vector<Point> points;
  std::vector<std::array<std::int64_t, 3>> triangles;  // of an OFF mesh
};

// PLY, OFF, or a point on each line; recognised by content. Never empty.
Cloud parse_cloud(std::string bytes, std::string_view source);

// A part's number on each line, from 1. The result counts from 0.
std::vector<std::int32_t> parse_parts(std::string bytes, std::string_view source);

// The vertices of an ASCII or binary file.
std::vector<Point> parse_ply(std::string_view bytes, std::string_view source);

// Throws bad input unless it is a number that a float holds.
double checked_coordinate(double value);
double parse_coordinate(const std::string& cell);

}  // namespace lockstep
