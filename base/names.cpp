#include "base/names.h"

#include <fnmatch.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/text.h"

namespace lockstep {
namespace {

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t best =
          std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter != b[j - 1] ? 1 : 0)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

std::string nearest_name(std::string_view name, const std::vector<std::string>& candidates) {
  const std::string lower = to_lower(name);
  const auto nearest = std::ranges::min_element(candidates, {}, [&](const std::string& candidate) {
    return edit_distance(lower, to_lower(candidate));
  });
  return nearest == candidates.end() ? "" : *nearest;
}

std::string unknown_name(std::string_view kind, std::string_view name,
                         const std::vector<std::string>& valid) {
  return fmt::format("unknown {} '{}'; did you mean '{}'? (one of: {})", kind, name,
                     nearest_name(name, valid), fmt::join(valid, ", "));
}

std::set<std::string> select_names(const std::vector<std::string>& names,
                                   const std::vector<std::string>& patterns, std::string_view flag,
                                   std::string_view kind, const std::string& prefix) {
  std::set<std::string> selected;
  for (const std::string& pattern : patterns) {
    if (!pattern.starts_with('*') && !pattern.starts_with(prefix.substr(0, prefix.rfind('.')))) continue;
    bool found = false;
    for (const std::string& name : names) {
      if (!matches(prefix + name, pattern) && !matches(prefix + name, pattern + ".*")) continue;
      selected.insert(name);
      found = true;
    }
    if (!found)
      throw bad_input("{}: '{}' matches no {}; the nearest is '{}'", flag, pattern, kind,
                      prefix + nearest_name(pattern, names));
  }
  return selected;
}

bool matches(const std::string& name, const std::string& pattern) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

}  // namespace lockstep
