#pragma once

#include "worker/kernels/formula.h"

// Instructions run a formula on a machine with one register, the accumulator, which holds a whole tile.
namespace lockstep::sweep {

struct Instruction {
  enum class Kind : std::uint8_t {
    kLoad,     // Loads the slot `target` into the accumulator.
    kCompute,  // Computes a step, whose first operand is in the accumulator.
    kStore,    // Stores the accumulator in the slot `target`.
    kOutput,   // Writes the accumulator to output number `target`.
    kSum,      // Adds the accumulator to sum number `target`.
    kPrefetch  // Prefetches for stream number `target`.
  };

  Kind kind;
  int target;          // For kCompute, the target is the step's number.
  Formula::Step step;  // The step's second and third operands are slots.
};

// Compiles a formula in which step i uses memory slot i. `outputs` and `sums` list steps. The prefetches are
// spread through the program, so that memory is busy while the core computes.
std::vector<Instruction> program_for(const Formula& formula, const std::vector<int>& outputs,
                                     const std::vector<int>& sums, int streams);

}  // namespace lockstep::sweep
