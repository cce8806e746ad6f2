#pragma once

#include <optional>
#include <string>

#include "base/array.h"
#include "base/input_file.h"

namespace lockstep {

// The array of a NumPy .npy file, in either memory order. It points into `file`, unless it is
// big-endian. uint64 is read as int64.
Array read_npy(const SharedBytes& file);

// The elements of a file that holds strings, one for each row. Empty for any other .npy file.
std::optional<std::vector<std::string>> read_npy_texts(const SharedBytes& file);

}  // namespace lockstep
