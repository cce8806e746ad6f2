#pragma once

#include <map>
#include <string>

namespace lockstep {

// Assets map file names to the contents of files that the weights depend on, such as a vocabulary.
using Assets = std::map<std::string, std::string>;

// Returns a checksum of the assets, or an empty string if there are none.
std::string fingerprint_of(const Assets& assets);

}  // namespace lockstep
