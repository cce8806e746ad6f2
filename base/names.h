#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace lockstep {

// The candidate with the smallest edit distance from `name`, ignoring case.
std::string nearest_name(std::string_view name, const std::vector<std::string>& candidates);

// "unknown model 'resnet19'; did you mean 'resnet18'? (one of: ...)"
std::string unknown_name(std::string_view kind, std::string_view name, const std::vector<std::string>& valid);

// Shell-style matching: * ? and [a-z].
bool matches(const std::string& name, const std::string& pattern);

// The names that match one of `patterns`, or lie under one that does: "layer1" takes "layer1.0.conv1". A
// pattern that takes none is bad input, which says that `flag` matches no `kind`. With several models,
// patterns see `prefix` before each name, and those that begin with another model's are passed over.
std::set<std::string> select_names(const std::vector<std::string>& names,
                                   const std::vector<std::string>& patterns, std::string_view flag,
                                   std::string_view kind, const std::string& prefix = "");

// The entry of `table` whose `name` member matches; bad input when there is none.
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
