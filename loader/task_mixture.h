#pragma once

#include <memory>

#include "loader/dataset.h"
#include "loader/sample_order.h"

// A mixture presents several tasks' data sets as one. All must have the same fields. Each sample keeps those
// fields, and gets its task's number as one more.
namespace lockstep {

constexpr const char* kTaskField = "task";

// Returns the name of a field in a mixture. Only zipped() has more than one part.
inline std::string mixed_name(std::size_t part, const std::string& name) {
  return part == 0 ? name : name + "." + std::to_string(part);
}

using TaskSets = std::vector<std::shared_ptr<const Dataset>>;

// A TaskSampler picks the task that a step trains from the cursor alone, so that ranks and restarts agree.
struct TaskSampler {
  std::int64_t seed;
  std::vector<double> weights;
  std::int64_t anneal_epochs = 0;  // Unless this is 0, the weights' exponent falls from 1 to 0.2 over it.

  std::size_t operator()(Cursor step) const;
};

// Returns a training set in which each sample holds one sample of every task. It is as large as the largest
// set. The smaller sets wrap around, and continue in the next epoch from where they stopped.
std::unique_ptr<Dataset> zipped(TaskSets sets);
// Returns a training set in which each step has one task's samples. It is sized and wraps as zipped().
std::unique_ptr<Dataset> interleaved(TaskSets sets, TaskSampler sampler);

// Returns an evaluation set that has every sample of every task once.
std::unique_ptr<Dataset> back_to_back(TaskSets sets);

}  // namespace lockstep
