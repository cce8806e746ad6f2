#include "worker/train/evaluation.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "loader/hold_out.h"
#include "worker/tasks/settings.h"
#include "worker/train/evaluation_batches.h"
#include "worker/train/user_metrics.h"

namespace lockstep {
namespace {

// The samples are chosen at random, since data in class folders or of several tasks comes sorted.
std::unique_ptr<Dataset> shortened(const Dataset& whole, std::int64_t samples) {
  const double fraction = static_cast<double>(samples) / static_cast<double>(whole.size());
  if (fraction <= 0 || fraction >= 1) return nullptr;
  return hold_out({std::shared_ptr<void>(), &whole}, Split::kEval, fraction, 0);
}

std::vector<double> sum_over_slices(const Context& context, const Tensors& local, std::size_t length) {
  const Slices slices = context.slices();
  std::vector<double> rows(length * slices.table_rows());
  for (std::size_t row = slices.first_local_row(); const at::Tensor& total : local) {
    if (total.defined())
      std::copy_n(total.cpu().const_data_ptr<double>(), length, rows.data() + (row * length));
    ++row;
  }
  sum_over_ranks(context.rank.host, rows);
  for (std::size_t i = length; i < rows.size(); ++i) rows[i % length] += rows[i];
  rows.resize(length);
  return rows;
}

void record_member(const Evaluation& result, double least_gain, RunState::Member& member) {
  member.clear_score();
  member.clear_metrics();
  if (std::isfinite(result.score)) member.set_score(result.score);
  for (const auto& [name, value, goal] : result.metrics) {
    const auto* real = std::get_if<double>(&value);
    if (real != nullptr && std::isfinite(*real)) (*member.mutable_metrics())[name] = *real;
  }
  const bool improved = member.has_score() &&
                        (!member.has_score_to_beat() || result.score > member.score_to_beat() + least_gain);
  member.set_stale_evaluations(improved ? 0 : member.stale_evaluations() + 1);
  if (improved) member.set_score_to_beat(result.score);
}

// The schedule's reductions of the rate are kept.
void forget_scores(RunState::Member& member) {
  const std::int64_t reductions = member.schedule().reductions();
  member.Clear();
  if (reductions > 0) member.mutable_schedule()->set_reductions(reductions);
}

void record_members(const TrainerConfig& config, const MonitoredMetric& monitored, Evaluations& results,
                    RunState& state) {
  state.set_evaluated_step(state.step());
  while (state.members_size() < std::ssize(results)) state.add_members();
  for (int index = 0; Evaluation& result : results) {
    RunState::Member& member = *state.mutable_members(index++);
    if (member.has_diverged_step()) continue;
    result.score = monitored.score(result);
    if (state.criterion() != monitored.text()) forget_scores(member);
    record_member(result, config.early_stopping_min_delta(), member);
    // The accuracy of no samples is NaN.
    if (const auto accuracy = result.accuracy; accuracy && std::isfinite(*accuracy))
      state.set_best_accuracy(std::max(*accuracy, state.best_accuracy()));
  }
  state.set_criterion(monitored.text());
}

// Evaluates that many `samples`, or all of them if it is 0.
std::optional<Evaluations> evaluate_samples(const Run& run, std::int64_t samples, bool is_trial,
                                            RunState& state, const std::function<void()>& before_failing) {
  const Context& context = run.context();
  Task& task = run.task();
  context.rank.activity.enter(Phase::kEvaluation);
  const TrainerConfig& config = context.config.trainer();
  if (PythonTask* python = run.python_task()) {
    std::optional<Evaluations> results = python->evaluate_samples(samples, is_trial);
    if (results)
      together(context.rank.host, [&] { record_members(config, run.monitored(), *results, state); });
    return results;
  }
  const auto part = shortened(task.dataset(Split::kEval), samples);
  const Dataset& dataset = part ? *part : task.dataset(Split::kEval);
  Predictor* predictor = task.predictor();
  std::optional<UserMetrics> user_metrics;
  if (predictor != nullptr && predictor->has_user_metrics())
    user_metrics.emplace(context.rank.host, *predictor, is_trial);

  Tensors totals(context.slices().local.size);
  // The sums come last, after the kept tensors.
  const auto compute = [&](const Batch& batch) {
    Tensors kept;
    const at::Tensor sums =
        user_metrics ? predictor->evaluate_keeping(batch, kept) : task.evaluate(batch, Split::kEval);
    kept.push_back(sums);
    return kept;
  };
  const auto collect = [&](std::vector<SliceResult> results) {
    for (std::size_t i = 0; i < results.size(); ++i) {
      Tensors& kept = results[i].tensors;
      if (kept.empty()) continue;
      totals[i] = totals[i].defined() ? totals[i] + kept.back() : kept.back();
      kept.pop_back();
    }
    if (user_metrics) user_metrics->gather(results);
  };
  const auto skipped = for_each_evaluation_batch(
      run, dataset, {.compute = compute, .collect = collect, .before_failing = before_failing});
  if (!skipped) return std::nullopt;

  const std::size_t each = task.evaluation_sums();
  const std::vector<double> sums =
      sum_over_slices(context, totals, each * task.learners().front()->store.members());
  Evaluations results;
  for (std::size_t at = 0; at < sums.size(); at += each) {
    Evaluation& result = results.emplace_back(task.summarise(std::span(sums).subspan(at, each)));
    if (*skipped == 0) continue;
    result.metrics.push_back({"skipped_files", *skipped});
    result.summary += fmt::format("  ({} left out)", count_of(*skipped, "bad file"));
  }
  if (user_metrics) user_metrics->add_to(results, state, run.monitored());
  record_members(config, run.monitored(), results, state);
  return results;
}

}  // namespace

std::optional<Evaluations> evaluate(const Run& run, std::int64_t global_batch, RunState& state,
                                    const std::function<void()>& before_failing) {
  return evaluate_samples(run, run.context().config.trainer().validation_steps() * global_batch, false, state,
                          before_failing);
}

// A metric may be undefined for a few samples, as an AUC is for those of one class. So a failure on one batch
// counts only if the whole evaluation repeats it.
void try_user_metrics(const Run& run) {
  const Predictor* predictor = run.task().predictor();
  const Context& context = run.context();
  const bool has_metrics = run.python_task() != nullptr
                               ? run.python_task()->has_user_metrics()
                               : predictor != nullptr && predictor->has_user_metrics();
  if (!has_metrics || !context.mode().reads_evaluation_data()) return;
  RunState unused;
  try {
    evaluate_samples(run, evaluation_rows(context) * context.slices().count, true, unused, {});
  } catch (const AgreedError&) {
    const TrainerConfig& config = context.config.trainer();
    evaluate_samples(run, config.validation_steps() * config.global_batch_size(), true, unused, {});
  }
}

bool out_of_patience(const TrainerConfig& config, const RunState& state) {
  const std::int64_t patience = config.early_stopping_patience();
  return patience > 0 && std::ranges::all_of(state.members(), [&](const RunState::Member& member) {
           return member.has_diverged_step() || member.stale_evaluations() >= patience;
         });
}

std::vector<Picture> draw_pictures(const Task& task) {
  const c10::AutoGradMode no_grad(false);
  return task.pictures();
}

ExitCode judge_accuracy(const Communicator& host, double accuracy, double target) {
  if (accuracy >= target) return ExitCode::kDone;
  if (host.rank() == 0) log::error("the accuracy of {:.2f}% misses --target_accuracy {:g}", accuracy, target);
  return ExitCode::kTargetMissed;
}

}  // namespace lockstep
