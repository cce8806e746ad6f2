#pragma once

#include <vector>

#include "worker/rank/slices.h"

namespace lockstep {

// A SumTree plans how the ranks add up the slices in one fixed binary tree: ((0 + 1) + (2 + 3)) + (4 + 5),
// and so on. Each rank adds up the subtrees within its own slices, and then those subtrees are added up in
// the same way. Both phases go through their terms in order, with a stack of partial sums.
struct SumTree {
  // A term is put on the stack at `place`. Then the top two are replaced by their sum, `additions` times.
  struct Push {
    int place;
    int additions;
  };
  // A Subtree is the sum left at `place` of a rank's stack. It is pushed with `additions`, as in a Push.
  struct Subtree {
    int rank;
    int place;
    int additions;
  };

  explicit SumTree(const Slices& slices);

  std::vector<Push> by_slice;
  std::vector<Subtree> subtrees;
  int most_held = 0;  // No rank's stack grows deeper than this, which is at most 2 log2(slices), or 1.
  int most_left = 0;  // No rank's stack ends deeper than this.
};

}  // namespace lockstep
