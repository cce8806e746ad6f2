#include "worker/train/monitored_metric.h"

#include <algorithm>

#include "base/names.h"
#include "base/text.h"

namespace lockstep {

MonitoredMetric::MonitoredMetric(const TrainerConfig& config, const Task& task)
    : metric_(config.best_checkpoint_eval_metric()),
      is_tasks_own_(metric_.empty() && config.best_checkpoint_metric_comp() == "auto") {
  // Of made-up sums, for the names alone: a mistake should show now, and not after the first epoch.
  const Evaluation example = task.summarise(std::vector<double>(task.evaluation_sums(), 1));
  if (metric_.empty()) metric_ = example.main_metric.empty() ? "score" : example.main_metric;
  std::ranges::replace(metric_, '|', '/');
  if (!is_tasks_own_) find_named(example.metrics, "--best_checkpoint_eval_metric", metric_);

  const auto names_a_cost = [&](const std::string& word) { return metric_.ends_with(word); };
  higher_ = config.best_checkpoint_metric_comp() == "auto"
                ? std::ranges::none_of(split("loss error perplexity mse mae", " "), names_a_cost)
                : config.best_checkpoint_metric_comp() == "higher";
}

double MonitoredMetric::score(const Evaluation& evaluation) const {
  if (is_tasks_own_) return evaluation.score;
  const auto as_real = [](auto value) { return static_cast<double>(value); };
  return (higher_ ? 1 : -1) * std::visit(as_real, find_named(evaluation.metrics, "metric", metric_).value);
}

std::string MonitoredMetric::text() const { return metric_ + (higher_ ? ", higher" : ", lower"); }

}  // namespace lockstep
