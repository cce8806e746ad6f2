#pragma once

#include <optional>
#include <string>

#include "base/array.h"
#include "base/input_file.h"

namespace lockstep {

// Returns the array of a NumPy .npy file, in either memory order. It points into `file`, unless it is
// big-endian. uint64 is read as int64.
Array read_npy(const SharedBytes& file);

// Returns the strings of a file that holds one for each row, or nothing for a file of any other type.
std::optional<std::vector<std::string>> read_npy_texts(const SharedBytes& file);

}  // namespace lockstep
