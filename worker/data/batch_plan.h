#pragma once

#include "loader/sample_order.h"

namespace lockstep {

// How each global batch is cut: into a slice for each rank, and each slice evenly into micro-batches.
struct BatchPlan {
  std::int64_t global_batch;
  std::int64_t accumulation_steps;  // for a full batch
  int ranks;                        // the virtual ones, if there are any

  // Of any micro-batch.
  std::int64_t most_rows() const { return divide_up(divide_up(global_batch, ranks), accumulation_steps); }
  // The forward passes that every rank makes for a global batch of this size.
  std::int64_t micro_batches(std::int64_t global_size) const;

  // Whether any forward pass from `start` on has a single sample: on one rank, or with `pooled`, on all
  // together.
  bool has_single_sample_pass(const SampleOrder& order, Cursor start, bool pooled) const;
};

}  // namespace lockstep
