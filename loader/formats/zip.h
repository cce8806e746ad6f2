#pragma once

#include <map>
#include <string>

#include "base/input_file.h"

namespace lockstep {

using ZipEntries = std::map<std::string, SharedBytes, std::less<>>;

// Returns the entries by name, without the first folder. Checks every entry's CRC, and throws bad input if
// they unpack to more than `limit` bytes. Entries that are not compressed point into `file`.
ZipEntries read_zip(const SharedBytes& file, std::size_t limit);

}  // namespace lockstep
