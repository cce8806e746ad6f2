#pragma once

#include <c10/util/SmallVector.h>

#include "loader/sample_order.h"
#include "worker/kernels/formula.h"

// The loops that run a formula over strided memory, on one thread. They take a tile through all its steps,
// in registers, so memory is passed over once.
namespace lockstep::sweep {

// Innermost first, and at least two: a row, and the rows.
using Dimensions = c10::SmallVector<std::int64_t, 6>;

template <typename Pointer>
struct Operand {
  int step;
  Pointer data;
  Dimensions strides;
};

template <typename T>
struct Args {
  const Formula* formula;
  Dimensions sizes;
  std::uint64_t key;   // of the noise
  std::int64_t first;  // numbers its first element, for the noise
  std::vector<Operand<const T*>> inputs;
  std::vector<Operand<T*>> outputs;    // each row is contiguous
  std::vector<Operand<double*>> sums;  // gain the elements that a stride of 0 brings together
};

// Runs these rows, which are numbered through all planes. T is float or double.
template <typename T>
void run(const Args<T>& args, Range rows);

}  // namespace lockstep::sweep
