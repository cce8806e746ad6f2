#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace lockstep {

// Returns the candidate with the smallest edit distance from `name`, ignoring case.
std::string nearest_name(std::string_view name, const std::vector<std::string>& candidates);

// Returns a message such as "unknown model 'resnet19'; did you mean 'resnet18'? (one of: ...)".
std::string unknown_name(std::string_view kind, std::string_view name, const std::vector<std::string>& valid);

// Returns whether `name` matches a shell pattern, which may use *, ? and [a-z].
bool matches(const std::string& name, const std::string& pattern);

// Returns the names that match a pattern or lie under a match: "layer1" selects "layer1.0.conv1". A pattern
// that selects nothing is bad input, which says that `flag` matches no `kind`. With several models, names are
// matched with `prefix` in front, and patterns with another model's prefix are skipped.
std::set<std::string> select_names(const std::vector<std::string>& names,
                                   const std::vector<std::string>& patterns, std::string_view flag,
                                   std::string_view kind, const std::string& prefix = "");

// Returns the entry of `table` with this `name`. Throws bad input if there is none.
template <typename Table>
const auto& find_named(const Table& table, std::string_view kind, std::string_view name) {
  std::vector<std::string> names;
  for (const auto& entry : table) {
    if (entry.name == name) return entry;
    names.emplace_back(entry.name);
  }
  throw bad_input("{}", unknown_name(kind, name, names));
}

}  // namespace lockstep
