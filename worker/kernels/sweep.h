#pragma once

#include <c10/util/SmallVector.h>

#include "loader/sample_order.h"
#include "worker/kernels/formula.h"

// These loops run a formula over strided memory, on one thread. They take a tile through all steps in
// registers, so they pass over memory once.
namespace lockstep::sweep {

// Dimensions are listed innermost first. There are at least two: the columns and the rows.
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
  std::uint64_t key;   // dropout key
  std::int64_t first;  // Dropout numbers the elements from this index.
  std::vector<Operand<const T*>> inputs;
  std::vector<Operand<T*>> outputs;    // Each output row is contiguous.
  std::vector<Operand<double*>> sums;  // A sum reduces over the dimensions in which its stride is 0.
};

// Runs `rows`, which are numbered across all planes. T is float or double.
template <typename T>
void run(const Args<T>& args, Range rows);

}  // namespace lockstep::sweep
