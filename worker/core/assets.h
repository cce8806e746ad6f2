#pragma once

#include <map>
#include <string>

namespace lockstep {

// Files without which the weights make no sense, such as a vocabulary: their contents, by name.
using Assets = std::map<std::string, std::string>;

// Empty if there are no assets.
std::string fingerprint_of(const Assets& assets);

}  // namespace lockstep
