#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

constexpr const char* kNativeConvolution = "lockstep::conv2d";
// After those of aten::conv2d.
constexpr std::size_t kPoolArgument = 7;
constexpr std::size_t kReluArgument = 8;

// Of an input, a list of weights and one of biases.
constexpr const char* kNativeLinears = "lockstep::linear";

// Those two, and others that stand in for LibTorch's under their names. Each chooses between Lockstep's
// kernels and LibTorch's when it sees the shapes.
BoundOperators native_kernels();

}  // namespace lockstep
