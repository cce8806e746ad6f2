#pragma once

#include <vector>

#include "loader/sample_order.h"

namespace lockstep {

// A plan cuts each global batch into a slice for each rank, and each slice evenly into micro-batches. The
// step, the loader and the data processes all take their bounds from it.
struct BatchPlan {
  std::int64_t global_batch;
  std::int64_t accumulation_steps;  // micro-batches in each slice of a full batch
  int ranks;                        // With virtual ranks, this is their number.

  // Returns the most rows that a micro-batch can have.
  std::int64_t most_rows() const { return divide_up(divide_up(global_batch, ranks), accumulation_steps); }
  // Cuts a slice of `rows` samples, from a global batch of `global_size`. Every slice gets the same number of
  // micro-batches, so the last ones of a short slice may be empty.
  std::vector<Range> micro_batches(std::int64_t global_size, std::int64_t rows) const;

  // Returns whether any forward pass from `start` on has a single sample: on one rank, or with `pooled`, on
  // all together.
  bool has_single_sample_pass(const SampleOrder& order, Cursor start, bool pooled) const;
};

}  // namespace lockstep
