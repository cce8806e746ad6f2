#pragma once

#include "worker/kernels/formula.h"

// A formula for a machine with one register, the accumulator, which holds a whole tile.
namespace lockstep::sweep {

struct Instruction {
  enum class Kind : std::uint8_t {
    kLoad,     // the slot `target`
    kCompute,  // a step, whose first operand is in the accumulator
    kStore,    // to the slot `target`
    kOutput,   // to the output number `target`
    kSum,      // to the sum number `target`
    kPrefetch  // for the stream number `target`
  };

  Kind kind;
  int target;          // for kCompute, the step's number
  Formula::Step step;  // its other operands are slots
};

// Each step has a slot in memory, of its own number. `outputs` and `sums` are steps. The prefetches are
// spread through the program, so that memory is busy while the core computes.
std::vector<Instruction> program_for(const Formula& formula, const std::vector<int>& outputs,
                                     const std::vector<int>& sums, int streams);

}  // namespace lockstep::sweep
