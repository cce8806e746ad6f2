#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

constexpr std::string_view kOwnConvolution = "lockstep::conv2d";

// The pass: each conv2d becomes the operator below, and takes in a 2x2 max-pool and a ReLU that follow it.
Graph with_own_convolutions(Graph graph);

// Chooses between Lockstep's kernels and LibTorch's when it sees the shapes.
Operator own_convolution();

}  // namespace lockstep
