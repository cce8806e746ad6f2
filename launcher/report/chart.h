#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace lockstep {

using Curve = std::map<std::int64_t, double>;  // step -> value

// Returns a figure with inline SVG, or "" if there are no points. Curve i has html::colour(i), and each of
// `restarts` gets a dashed line.
std::string line_chart(std::string_view title, const std::vector<Curve>& curves,
                       const std::vector<std::int64_t>& restarts);

}  // namespace lockstep
