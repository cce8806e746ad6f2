#pragma once

#include "proto/config.pb.h"
#include "worker/step/task.h"

namespace lockstep {

// The direction that is usual for a metric of this name, as in "val_auc" or "wer", if there is one.
Goal goal_of_metric(std::string_view name);

// What makes one evaluation better than another.
class MonitoredMetric {
 public:
  // Throws bad input for a metric that the task does not report, or whose direction is unknown.
  MonitoredMetric(const TrainerConfig& config, Task& task);

  // Higher is better.
  double score(const Evaluation& evaluation) const;
  // "perplexity, lower".
  std::string text() const;

 private:
  std::string metric_;
  bool higher_;
  bool is_tasks_score_;
};

}  // namespace lockstep
