#pragma once

#include <memory>

#include "loader/dataset.h"
#include "loader/sample_order.h"

// Several tasks' data sets as one. All must have the same fields; a task's sample keeps them, and gets its
// task's number as one more.
namespace lockstep {

constexpr const char* kTaskField = "task";

// The name of a field in a mixture. Only side_by_side() has parts after the first.
inline std::string mixed_name(std::size_t part, const std::string& name) {
  return part == 0 ? name : name + "." + std::to_string(part);
}

using TaskSets = std::vector<std::shared_ptr<const Dataset>>;

// Which task a step trains. A function of the step's place alone, so that ranks and restarts agree.
struct TaskSampler {
  std::int64_t seed;
  std::vector<double> weights;
  std::int64_t anneal_epochs = 0;  // unless 0, the weights' exponent falls from 1 to 0.2 in this many

  std::size_t operator()(Cursor step) const;
};

// For training, both as large as the largest set. The others go round, and go on in the next epoch from where
// they stopped.
// Each sample holds one of every task.
std::unique_ptr<Dataset> side_by_side(TaskSets sets);
// Each step's samples are of one task.
std::unique_ptr<Dataset> interleaved(TaskSets sets, TaskSampler sampler);

// For evaluation: every sample once.
std::unique_ptr<Dataset> back_to_back(TaskSets sets);

}  // namespace lockstep
