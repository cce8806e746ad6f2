#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace lockstep {

using Curve = std::map<std::int64_t, double>;  // by step

// A figure with inline SVG: curve i in html::colour(i), and a dashed line at each of `restarts`. Empty
// without points.
std::string line_chart(std::string_view title, const std::vector<Curve>& curves,
                       const std::vector<std::int64_t>& restarts);

}  // namespace lockstep
