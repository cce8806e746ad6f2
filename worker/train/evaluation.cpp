#include "worker/train/evaluation.h"

#include <c10/core/GradMode.h>

#include <numeric>

#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "loader/hold_out.h"
#include "worker/data/feeder.h"
#include "worker/device/autocast.h"
#include "worker/tasks/settings.h"

namespace lockstep {
namespace {

// A random choice, since data in class folders or of several tasks comes sorted.
std::unique_ptr<Dataset> shortened(const Dataset& whole, std::int64_t samples) {
  const double fraction = static_cast<double>(samples) / static_cast<double>(whole.size());
  if (fraction <= 0 || fraction >= 1) return nullptr;
  return hold_out({std::shared_ptr<void>(), &whole}, Split::kEval, fraction, 0);
}

// A model that draws noise gets the same samples together, from the same seed, on any number of ranks.
constexpr std::int64_t kSamplesPerSeed = 8;

// Filled up with its first sample, so that no rank's slice is ever short.
std::unique_ptr<Dataset> in_whole_batches(const Dataset& dataset, std::int64_t global_batch) {
  std::vector<std::int64_t> ids(divide_up(dataset.size(), global_batch) * global_batch);
  std::iota(ids.begin(), ids.begin() + dataset.size(), 0);
  return subset({std::shared_ptr<void>(), &dataset}, std::move(ids));
}

// Drops the filling, and seeds the noise by the first sample.
void fix_noise(DeviceBatch& batch, std::int64_t samples, Task& task) {
  const std::vector<std::int64_t>& ids = batch.fields.sample_ids;
  batch.size = std::ranges::lower_bound(ids, samples) - ids.begin();
  if (batch.size == 0) return;
  for (Learner* learner : task.learners())
    learner->replica.set_evaluation_seed(Random(Purpose::kEvaluation, {ids.front()}).next());
  batch.fields = batch.fields.rows(0, batch.size);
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

void record_members(const TrainerConfig& config, const MonitoredMetric& monitored, Evaluations& results,
                    RunState& state) {
  state.set_evaluated_step(state.step());
  while (state.members_size() < std::ssize(results)) state.add_members();
  for (int index = 0; Evaluation& result : results) {
    result.score = monitored.score(result);
    RunState::Member& member = *state.mutable_members(index++);
    if (member.has_diverged_step()) continue;
    if (state.criterion() != monitored.text()) member.Clear();
    record_member(result, config.early_stopping_min_delta(), member);
    if (const auto accuracy = result.accuracy; accuracy && std::isfinite(*accuracy))  // of nothing, it is NaN
      state.set_best_accuracy(std::max(*accuracy, state.best_accuracy()));
  }
  state.set_criterion(monitored.text());
}

}  // namespace

at::Tensor evaluate_batch(const Context& context, Task& task, const DeviceBatch& batch, Split split) {
  const c10::AutoGradMode no_grad(false);
  const Autocast autocast(context.device.where().type(), context.config.runtime().mixed_precision_dtype());
  return task.evaluate(batch.fields, split);
}

std::optional<Evaluations> evaluate(const Run& run, std::int64_t global_batch, RunState& state) {
  const Context& context = run.context();
  Task& task = run.task();
  context.activity.enter(Phase::kEvaluation);
  const TrainerConfig& config = context.config.trainer();
  const auto part = shortened(task.dataset(Split::kEval), config.validation_steps() * global_batch);
  const Dataset& dataset = part ? *part : task.dataset(Split::kEval);
  const bool noisy = std::ranges::any_of(
      task.learners(), [](const Learner* learner) { return learner->replica.draws_in_evaluation(); });
  const std::int64_t batch_size = (noisy ? kSamplesPerSeed : config.batch_size()) * context.host.size();
  const auto filled = noisy ? in_whole_batches(dataset, batch_size) : nullptr;
  const Dataset& loaded = filled ? *filled : dataset;
  const SampleOrder order{loaded.size(), batch_size};
  Feeder feeder(context.rank(), feeder_settings(context), loaded, order, {}, order.steps_per_epoch());

  at::Tensor total;
  for (std::int64_t i = 0; i < order.steps_per_epoch(); ++i) {
    if (any_rank(context.host, run.job().requests.stop_wanted())) return std::nullopt;
    DeviceBatch batch = feeder.next();
    if (noisy) fix_noise(batch, dataset.size(), task);
    if (batch.size == 0) continue;
    const at::Tensor sums = evaluate_batch(context, task, batch, Split::kEval);
    total = total.defined() ? total + sums : sums;
  }

  context.synchronize();
  const std::size_t each = task.evaluation_sums();
  std::vector<double> sums(each * task.learners().front()->replica.members());
  if (total.defined()) std::copy_n(total.cpu().const_data_ptr<double>(), sums.size(), sums.begin());
  sum_over_ranks(context.host, sums);
  Evaluations results;
  for (std::size_t at = 0; at < sums.size(); at += each) {
    Evaluation& result = results.emplace_back(task.summarise(std::span(sums).subspan(at, each)));
    if (feeder.skipped() == 0) continue;
    result.metrics.push_back({"skipped_files", feeder.skipped()});
    result.summary += fmt::format("  ({} left out)", count_of(feeder.skipped(), "bad file"));
  }
  record_members(config, run.monitored(), results, state);
  return results;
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
