#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

// The pass: each conv2d and linear becomes one of the operators below. A convolution takes in a 2x2 max-pool
// and a ReLU that follow it.
Graph with_own_kernels(Graph graph);

// Each chooses between Lockstep's kernels and LibTorch's when it sees the shapes.
BoundOperators own_kernels();

}  // namespace lockstep
