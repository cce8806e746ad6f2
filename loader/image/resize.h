#pragma once

#include "loader/image/framing.h"

namespace lockstep {

// Writes the patch's window as `height` x `width` pixels of the patch's channels, with the antialiased
// bilinear filter of Pillow and torchvision.
void resize(const Patch& patch, int height, int width, bool mirror, std::uint8_t* out);

}  // namespace lockstep
