#pragma once

#include "worker/graph/operators.h"

// These operators replace LibTorch's, with the same schemas and results. They are composed of other LibTorch
// operators, so tests can compare them with the originals on a CPU.
namespace lockstep {

// Masked assignments become torch.where, since LibTorch's versions wait for the GPU and can't be captured.
BoundOperators masked_assignments();

// RNNs run layer by layer with dropout in between, and in the weights' type unless a GPU runs in float16.
BoundOperators layered_rnns();

// These pooling operators serve --deterministic, since their backward uses no atomic additions.
BoundOperators deterministic_pooling();

}  // namespace lockstep
