#pragma once

#include <yaml-cpp/yaml.h>

#include <string>
#include <vector>

namespace lockstep {

// Returns the documents of a YAML or JSON text. Throws bad input that names `source` and the line.
std::vector<YAML::Node> load_yaml(const std::string& text, std::string_view source);

// Returns a map's keys and values, including those that `<<` merges in, unless the map has the key itself.
std::vector<std::pair<YAML::Node, YAML::Node>> entries_of(const YAML::Node& map, std::string_view source);

// Returns whether an alias near the top of `document` refers to `value`, or to one of its direct children.
bool is_aliased(const YAML::Node& value, const YAML::Node& document);

}  // namespace lockstep
