#include "worker/parallel/sum_tree.h"

#include <algorithm>

namespace lockstep {
namespace {

// Pushes `right`, and returns how many additions that completes. The last slice's subtree may be short.
int push_subtree(std::vector<Range>& stack, Range right, int slices) {
  int additions = 0;
  for (; !stack.empty(); ++additions, stack.pop_back()) {
    const Range left = stack.back();
    const bool is_complete = right.size == left.size || right.begin + right.size == slices;
    if (left.begin % (2 * left.size) != 0 || !is_complete) break;
    right = {left.begin, left.size + right.size};
  }
  stack.push_back(right);
  return additions;
}

}  // namespace

SumTree::SumTree(const Slices& slices) {
  std::vector<Range> of_all;
  for (int rank = 0; rank < slices.ranks; ++rank) {
    std::vector<Range> local;
    const auto held = [&local] { return static_cast<int>(local.size()); };
    for (std::int64_t slice = slices.of(rank).begin; slice < slices.of(rank + 1).begin; ++slice) {
      const int place = held();
      by_slice.push_back({place, push_subtree(local, {slice, 1}, slices.count)});
      most_held = std::max(most_held, held());
    }
    most_left = std::max(most_left, held());
    for (int place = 0; place < held(); ++place)
      subtrees.push_back({rank, place, push_subtree(of_all, local[place], slices.count)});
  }
}

}  // namespace lockstep
