#pragma once

#include <memory>

#include "loader/dataset.h"
#include "loader/image/source.h"

namespace lockstep {

// Seven-segment digits, 28x28 and grey, of random size, place and slant, over noise.
std::unique_ptr<ImageSource> generate_digits(Split split, std::int64_t count);

// Noise with random labels. A few hundred images repeat, so any count fits in memory.
std::unique_ptr<ImageSource> generate_noise(Split split, std::int64_t count, ImageShape shape,
                                            std::int64_t classes);

}  // namespace lockstep
