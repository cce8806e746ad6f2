#pragma once

#include "base/array.h"
#include "base/input_file.h"

namespace lockstep {

// The array of a NumPy .npy file, in either memory order. It points into `file`.
Array read_npy(const SharedBytes& file);

}  // namespace lockstep
