#pragma once

#include "worker/compile/native_operators.h"

namespace lockstep {

// Replaces each conv2d and linear by an operator of native_kernels(). A convolution absorbs a following 2x2
// max-pool and ReLU, and the linear layers of one module that read the same input become one node.
Graph with_native_kernels(Graph graph);

}  // namespace lockstep
