#include "worker/train/user_metrics.h"

#include <ATen/ops/zeros.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "base/text.h"
#include "collectives/exchange.h"
#include "worker/checkpoint/tensor_files.h"

namespace lockstep {
namespace {

void add_batches(NamedTensors& results, std::string_view name, const Tensors& batches) {
  for (std::size_t i = 0; i < batches.size(); ++i)
    results.push_back({fmt::format("{}.{}", name, i), batches[i]});
}

}  // namespace

void UserMetrics::gather(const std::vector<SliceResult>& kept) {
  const std::vector<Tensors> gathered = gather_rows(host_, kept);
  batches_.resize(std::max(batches_.size(), gathered.size()));
  for (std::size_t i = 0; i < gathered.size(); ++i)
    std::ranges::copy(gathered[i], std::back_inserter(batches_[i]));
}

std::vector<Metric> UserMetrics::of_member(std::size_t member, std::size_t members) {
  std::vector<Metric> metrics;
  std::vector<std::string> names;
  on_first_rank(host_, [&] {
    NamedTensors results;
    add_batches(results, "outputs", std::exchange(batches_[member], {}));
    if (batches_.size() > members) add_batches(results, "targets", batches_.back());
    if (is_trial_) add_batches(results, "untrained", {at::zeros({1})});
    metrics = predictor_.user_metrics([&](const ByteSink& sink) { write_tensors(results, sink); });
    std::ranges::transform(metrics, std::back_inserter(names), &Metric::name);
  });
  names = split(broadcast_text(host_, fmt::format("{}", fmt::join(names, "\n"))), "\n");
  std::vector<double> values(names.size());
  std::ranges::transform(metrics, values.begin(), &Metric::number);
  sum_over_ranks(host_, values);
  metrics.clear();
  for (std::size_t i = 0; i < names.size(); ++i) metrics.push_back({names[i], values[i]});
  return metrics;
}

void UserMetrics::add_to(Evaluations& results, const RunState& state, const MonitoredMetric& monitored) {
  for (int member = 0; member < std::ssize(results); ++member) {
    if (member < state.members_size() && state.members(member).has_diverged_step()) continue;
    Evaluation& result = results[member];
    for (const Metric& metric : of_member(member, results.size())) {
      const auto same = std::ranges::find(result.metrics, metric.name, &Metric::name);
      (same == result.metrics.end() ? result.metrics.emplace_back(metric) : *same).value = metric.value;
      result.summary += fmt::format("  {} {:.4g}", metric.name, metric.number());
      if (metric.name == result.main_metric) result.rank_by(metric.name);
    }
    together(host_, [&] { monitored.score(result); });  // The metric's name can be checked only now.
  }
}

}  // namespace lockstep
