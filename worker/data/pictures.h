#pragma once

#include "loader/image/pixel_column.h"
#include "worker/core/metrics.h"
#include "worker/core/tensors.h"

namespace lockstep {

// Returns one sample of epoch 0, as a batch on `device`.
Tensors read_sample(const Dataset& dataset, std::int64_t id, at::Device device);

Bounds range_of(const at::Tensor& values);

// Draws the image in grey, or its first three channels in colour. `range` maps to black through white.
Picture picture_of(const at::Tensor& image, Planes planes, Bounds range);

}  // namespace lockstep
