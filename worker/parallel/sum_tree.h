#pragma once

#include <vector>

#include "worker/rank/slices.h"

namespace lockstep {

// How the ranks add up the slices in one fixed binary tree: ((0 + 1) + (2 + 3)) + (4 + 5), and so on. Each
// rank adds up the subtrees that lie within its own slices, and then all of those are added up in the same
// way.
//
// Both go through their terms in order, with a stack of partial sums.
struct SumTree {
  // A term is put on the stack at `place`. Then the top two are replaced by their sum, `additions` times.
  struct Push {
    int place;
    int additions;
  };
  // What is left at `place` of a rank's stack.
  struct Subtree {
    int rank;
    int place;
    int additions;  // as in a Push
  };

  explicit SumTree(const Slices& slices);

  std::vector<Push> by_slice;
  std::vector<Subtree> subtrees;
  int most_held = 0;  // on any rank's stack: at most 2 log2 of the slices, or 1
  int most_left = 0;  // likewise, at the end
};

}  // namespace lockstep
