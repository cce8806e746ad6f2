#pragma once

#include "worker/compile/native_operators.h"

namespace lockstep {

// The pass: each conv2d and linear becomes an operator of native_kernels(). A convolution takes in a 2x2
// max-pool and a ReLU that follow it, and linear layers of one module that read one input become one node.
Graph with_native_kernels(Graph graph);

}  // namespace lockstep
