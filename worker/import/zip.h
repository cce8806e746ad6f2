#pragma once

#include <map>
#include <string>

#include "base/input_file.h"

namespace lockstep {

// By name, without the first folder.
using ZipEntries = std::map<std::string, SharedBytes, std::less<>>;

// Checks every entry's CRC. Entries that are not compressed point into `file`.
ZipEntries read_zip(const SharedBytes& file);

}  // namespace lockstep
