#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "proto/config.pb.h"

namespace YAML {
class Node;
}

// The text forms of param_groups. Each group is one word of that setting: a YAML map.
namespace lockstep {

// From a list of maps, or from one.
std::vector<std::string> group_words(const YAML::Node& value);
std::vector<std::string> group_words(std::string_view text);

// Throws bad input that names the key at fault.
ParamGroup parse_group(const std::string& word);
std::string group_text(const ParamGroup& group);

}  // namespace lockstep
