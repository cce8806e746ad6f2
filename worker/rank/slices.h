#pragma once

#include "collectives/communicator.h"
#include "loader/sample_order.h"

namespace lockstep {

// The parts that each global batch is cut into: one for each rank, or for each virtual rank.
struct Slices {
  // `virtual_ranks` is 0 where there are none.
  Slices(const Communicator& peers, int virtual_ranks)
      : are_virtual(virtual_ranks > 0),
        count(are_virtual ? virtual_ranks : peers.size()),
        ranks(peers.size()),
        local(of(peers.rank())) {}

  Range of(int rank) const { return share_of(count, ranks, rank); }
  int rank_of(int slice) const {
    int rank = 0;
    while (of(rank + 1).begin <= slice) ++rank;
    return rank;
  }

  bool are_virtual;
  int count;
  int ranks;
  Range local;
};

}  // namespace lockstep
