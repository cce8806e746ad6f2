#pragma once

#include "loader/formats/formats.h"

namespace lockstep {

// Generates seven-segment digits, 28x28 and grey, of random size, place and slant, over noise.
StoredData generate_digits(Split split, std::int64_t count);

// Generates noise with random labels. A few hundred images repeat, so any count fits in memory.
StoredData generate_noise(Split split, std::int64_t count, ImageShape shape, std::int64_t classes);

// Generates real numbers from -1 to 1, or the integers 0 and 1. Rows overlap in memory, so any count fits.
Column noise_column(Split split, std::int64_t count, std::string name, Element type, Shape row);

}  // namespace lockstep
