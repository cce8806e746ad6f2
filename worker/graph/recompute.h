#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

// A Segment is a run of nodes whose activations are dropped, and recomputed when backward first needs one.
struct Segment {
  struct Input {
    Value value;
    bool is_overwritten;  // If set, the input changes before backward, as BatchNorm's running statistics do.
  };

  std::size_t begin;
  std::size_t end;
  std::vector<Input> inputs;  // The segment reads these values from outside itself.
  bool draws;                 // If set, the segment draws random numbers.
};

// A SegmentRunner runs a segment's nodes on the values of their graph.
using SegmentRunner = std::function<void(Stack& values)>;

// Calls `run` now, and a copy of it in backward, with the same inputs, random numbers and autocast state. The
// autograd graph is unchanged, so gradients are bitwise identical and arrive in the same order.
void run_checkpointed(const Segment& segment, Stack& values, at::Device device, const SegmentRunner& run);

}  // namespace lockstep
