#pragma once

#include "collectives/communicator.h"
#include "loader/sample_order.h"

namespace lockstep {

// Each global batch is cut into slices: one for each rank, or for each virtual rank.
struct Slices {
  // `virtual_ranks` is 0 if the job has no virtual ranks.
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

  // To sum a value over the slices, each adds it to its row of a table, which the ranks then all-reduce.
  // Virtual ranks have a row each, so that the all-reduce is exact and the rows can be added up in a fixed
  // order.
  int table_rows() const { return are_virtual ? count : 1; }
  std::int64_t first_local_row() const { return are_virtual ? local.begin : 0; }

  bool are_virtual;
  int count;
  int ranks;
  Range local;
};

}  // namespace lockstep
