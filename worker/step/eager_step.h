#pragma once

#include "loader/batch_plan.h"
#include "worker/data/feeder.h"
#include "worker/step/task.h"

namespace lockstep {

struct StepSettings {
  BatchPlan batches;
  std::int64_t seed;
  std::string mixed_precision;  // Autocast takes this name.
  bool sync_batch_norm;
  std::int64_t steps_in_flight;  // With 0, the stepper chooses.
  bool cuda_graphs;
  int virtual_ranks = 0;
};

struct StepInput {
  std::int64_t step;
  std::span<const DeviceBatch> slices;  // These are this rank's slices of the global batch.
  at::Tensor control;                   // These are this rank's ControlWords.
  bool is_dry_run = false;  // A dry run stops after backward, and leaves the learners as they were.
};

// Runs one step of `task`, operator by operator.
void run_eagerly(const Rank& rank, const StepSettings& settings, Task& task, const StepInput& input);

// Returns the seed of the random numbers that one micro-batch of one slice draws in one step.
std::uint64_t noise_seed(const StepSettings& settings, std::int64_t step, std::int64_t slice,
                         int micro_batch = 0);

// Returns how many of its slices a rank computes in parallel.
int slices_at_once(Task& task);
// Calls `work` for 0 to `count` - 1, in parallel groups of slices_at_once(), and `after` for each group.
void for_each_slice(Task& task, std::size_t count, const std::function<void(std::int64_t)>& work,
                    const std::function<void(Range)>& after = {});

}  // namespace lockstep
