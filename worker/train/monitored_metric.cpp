#include "worker/train/monitored_metric.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "base/names.h"
#include "base/text.h"

namespace lockstep {
namespace {

// These patterns are matched against each word of a metric's name.
constexpr std::string_view kLowerIsBetter =
    "*loss *error errors err *perplexity ppl *mse *mae mape smape rmsle msle wer cer ter der eer nll bpc bpb "
    "fid "
    "kid lpips ece brier distance hausdorff hd95 epe";
constexpr std::string_view kHigherIsBetter =
    "*accuracy acc top1 top5 *auc auroc auprc ap map f1 fbeta precision recall sensitivity specificity *iou "
    "jaccard dice r2 pearson* spearman* correlation mcc kappa *bleu rouge* meteor chrf psnr ssim ndcg mrr "
    "match em reward";

bool has_any_word(std::string_view name, std::string_view patterns) {
  std::string words = to_lower(name);
  std::ranges::replace_if(words, [](unsigned char letter) { return std::isalnum(letter) == 0; }, ' ');
  return std::ranges::any_of(split(words, " "), [&](const std::string& word) {
    return std::ranges::any_of(split(patterns, " "),
                               [&](const std::string& pattern) { return matches(word, pattern); });
  });
}

// A task states the goal of its metrics, and only those of the user's metrics function go by their names.
bool higher_is_better(const std::vector<Metric>& of_task, const std::string& name) {
  const auto metric = std::ranges::find(of_task, name, &Metric::name);
  const Goal goal = metric != of_task.end() ? metric->goal : goal_of_metric(name);
  if (goal != Goal::kUnstated || name == "score") return goal != Goal::kLower;
  throw bad_input(
      "is '{}' better higher or lower? Unless it is misspelt, say which with --best_checkpoint_metric_comp",
      name);
}

}  // namespace

Goal goal_of_metric(std::string_view name) {
  if (has_any_word(name, kLowerIsBetter)) return Goal::kLower;
  return has_any_word(name, kHigherIsBetter) ? Goal::kHigher : Goal::kUnstated;
}

MonitoredMetric::MonitoredMetric(const TrainerConfig& config, Task& task)
    : metric_(config.best_checkpoint_eval_metric()),
      is_tasks_score_(metric_.empty() && config.best_checkpoint_metric_comp() == "auto") {
  // Made-up sums give the metrics' names, so that a mistake shows now, and not after the first epoch.
  const Evaluation example = task.summarise(std::vector<double>(task.evaluation_sums(), 1));
  if (metric_.empty()) metric_ = example.main_metric.empty() ? "score" : example.main_metric;
  std::ranges::replace(metric_, '|', '/');
  const bool has_more =
      example.metrics.empty() || (task.predictor() != nullptr && task.predictor()->has_user_metrics());
  if (!is_tasks_score_ && !has_more) find_named(example.metrics, "--best_checkpoint_eval_metric", metric_);

  higher_ = config.best_checkpoint_metric_comp() == "auto" ? higher_is_better(example.metrics, metric_)
                                                           : config.best_checkpoint_metric_comp() == "higher";
}

double MonitoredMetric::score(const Evaluation& evaluation) const {
  if (is_tasks_score_) return evaluation.score;
  return (higher_ ? 1 : -1) *
         find_named(evaluation.metrics, "--best_checkpoint_eval_metric", metric_).number();
}

std::string MonitoredMetric::text() const { return metric_ + (higher_ ? ", higher" : ", lower"); }

}  // namespace lockstep
