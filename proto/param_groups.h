#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "proto/config.pb.h"

namespace YAML {
class Node;
}

// These functions convert param_groups to and from text. Each group is one word of that setting, a YAML map.
namespace lockstep {

// Returns one word for each group, given a list of maps or a single map.
std::vector<std::string> group_words(const YAML::Node& value);
std::vector<std::string> group_words(std::string_view text);

// Parses one group. Throws bad input that names the key at fault.
ParamGroup parse_group(const std::string& word);
std::string group_text(const ParamGroup& group);

}  // namespace lockstep
