#include "worker/train/monitored_metric.h"

#include <algorithm>

#include "base/names.h"
#include "base/text.h"

namespace lockstep {
namespace {

// A task that was written for release 0.1 states no goal, and then the name decides.
bool higher_is_better(const std::vector<Metric>& metrics, const std::string& name) {
  const auto metric = std::ranges::find(metrics, name, &Metric::name);
  if (metric != metrics.end() && metric->goal != Goal::kUnstated) return metric->goal == Goal::kHigher;
  return std::ranges::none_of(split("loss error perplexity mse mae", " "),
                              [&](const std::string& word) { return name.ends_with(word); });
}

}  // namespace

MonitoredMetric::MonitoredMetric(const TrainerConfig& config, Task& task)
    : metric_(config.best_checkpoint_eval_metric()),
      is_tasks_own_(metric_.empty() && config.best_checkpoint_metric_comp() == "auto") {
  // Of made-up sums, for the names alone: a mistake should show now, and not after the first epoch.
  const Evaluation example = task.summarise(std::vector<double>(task.evaluation_sums(), 1));
  if (metric_.empty()) metric_ = example.main_metric.empty() ? "score" : example.main_metric;
  std::ranges::replace(metric_, '|', '/');
  const bool has_more = task.predictor() != nullptr && task.predictor()->has_own_metrics();
  if (!is_tasks_own_ && !has_more) find_named(example.metrics, "--best_checkpoint_eval_metric", metric_);

  higher_ = config.best_checkpoint_metric_comp() == "auto" ? higher_is_better(example.metrics, metric_)
                                                           : config.best_checkpoint_metric_comp() == "higher";
}

double MonitoredMetric::score(const Evaluation& evaluation) const {
  if (is_tasks_own_) return evaluation.score;
  return (higher_ ? 1 : -1) *
         find_named(evaluation.metrics, "--best_checkpoint_eval_metric", metric_).number();
}

std::string MonitoredMetric::text() const { return metric_ + (higher_ ? ", higher" : ", lower"); }

}  // namespace lockstep
