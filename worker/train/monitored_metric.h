#pragma once

#include "proto/config.pb.h"
#include "worker/step/task.h"

namespace lockstep {

// Returns the usual goal of a metric with this name, such as "val_auc" or "wer", if there is one.
Goal goal_of_metric(std::string_view name);

// A MonitoredMetric decides which of two evaluations is better.
class MonitoredMetric {
 public:
  // Throws bad input for a metric that the task does not report, or whose direction is unknown.
  MonitoredMetric(const TrainerConfig& config, Task& task);

  // A higher score is better.
  double score(const Evaluation& evaluation) const;
  // Returns the name and direction, as in "perplexity, lower".
  std::string text() const;

 private:
  std::string metric_;
  bool higher_;
  bool is_tasks_score_;
};

}  // namespace lockstep
