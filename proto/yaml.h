#pragma once

#include <yaml-cpp/yaml.h>

#include <string>
#include <vector>

namespace lockstep {

// The documents of a YAML or JSON text. Throws bad input that names `source` and the line.
std::vector<YAML::Node> load_yaml(const std::string& text, std::string_view source);

}  // namespace lockstep
