#pragma once

#include "worker/compile/own_operators.h"

namespace lockstep {

// The pass: each conv2d and linear becomes an operator of own_kernels(). A convolution takes in a 2x2
// max-pool and a ReLU that follow it, and linear layers of one module that read one input become one node.
Graph with_own_kernels(Graph graph);

}  // namespace lockstep
