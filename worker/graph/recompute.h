#pragma once

#include "worker/graph/operators.h"

namespace lockstep {

// Consecutive nodes whose activations are not kept, but computed again when backward first asks for one.
struct Segment {
  struct Input {
    Value value;
    bool is_overwritten;  // before backward, as BatchNorm's running statistics are
  };

  std::size_t begin;
  std::size_t end;
  std::vector<Input> inputs;  // what it reads from outside
  bool draws;                 // random numbers
};

// Runs a segment's nodes on the values of their graph.
using SegmentRunner = std::function<void(Stack& values)>;

// Calls `run` now, and a copy of it in backward, with the same inputs, random numbers and autocast.
// Autograd's graph stays what it would be, so gradients keep their bits and their order.
void run_checkpointed(const Segment& segment, Stack& values, at::Device device, const SegmentRunner& run);

}  // namespace lockstep
