#pragma once

#include "worker/graph/operators.h"

// Operators that replace LibTorch's, with the same schemas and results. They are written in
// LibTorch's other operators, so tests compare them with the originals on a CPU.
namespace lockstep {

// Assignments through a mask, as torch.where. LibTorch's wait for the GPU, and so can't be captured.
BoundOperators masked_assignments();

// RNNs layer by layer, with dropout between the layers, and in the weights' type unless a GPU runs in
// float16.
BoundOperators layered_rnns();

// Pooling whose backward uses no atomic additions, for --deterministic.
BoundOperators deterministic_pooling();

}  // namespace lockstep
