#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

constexpr const char* kNativeConvolution = "lockstep::conv2d";
// The pool and ReLU flags follow the arguments of aten::conv2d.
constexpr std::size_t kPoolArgument = 7;
constexpr std::size_t kReluArgument = 8;

// This operator takes an input, a list of weights and a list of biases.
constexpr const char* kNativeLinears = "lockstep::linear";

// Returns lockstep::conv2d, lockstep::linear, and operators that replace LibTorch's under the same names.
// Each chooses between a native kernel and LibTorch when it sees the shapes.
BoundOperators native_kernels();

}  // namespace lockstep
