#include "worker/tasks/model_loss.h"

#include <algorithm>
#include <cmath>

#include "worker/graph/operators.h"
#include "worker/tasks/measures.h"

namespace lockstep {
namespace {

constexpr std::size_t kScores = 3;

bool has_only_counted_terms(const SplitLoss& loss) {
  return loss.counts() > 0 && std::ranges::all_of(loss.terms, [](TermKind kind) {
           return kind == TermKind::kSumOverCount || kind == TermKind::kConstant;
         });
}

// The mean of no samples is NaN.
at::Tensor times_samples(const at::Tensor& mean, std::int64_t samples) {
  return (samples > 0 ? mean : mean.nan_to_num()) * samples;
}

at::Tensor counted(const GraphLearner& learner, const Tensors& inputs) {
  Tensors counts;
  for (int chunk = 0; chunk < learner.store.vmap_chunks(); ++chunk) {
    for (const Tensors& member : learner.count(chunk, inputs))
      std::ranges::copy(member, std::back_inserter(counts));
  }
  return joined(counts).view({learner.store.members(), -1});
}

}  // namespace

ModelLoss::ModelLoss(Model& model, LossExtras in_evaluation) {
  const LossForm form = model.signature ? model.signature->loss_form : LossForm::kMean;
  model.training.outputs.resize(1);
  training_ = split_loss(std::move(model.training), form, {});
  evaluation_ = split_loss(std::move(model.evaluation), form, in_evaluation);
  if (training_.counts() > 0) {
    const Graph& counting = model.counting.emplace(counting_graph(training_));
    counts_by_chance_ = draws_noise(counting);
    counts_by_weights_ = std::ranges::any_of(model.tensors, [&](const TensorSpec& spec) {
      return spec.role == TensorSpec::Role::kParameter && counting.tensors.contains(spec.name);
    });
  }
  model.training = std::exchange(training_.graph, {});
  model.evaluation = std::exchange(evaluation_.graph, {});
}

bool ModelLoss::needs_labels() const { return has_only_counted_terms(training_); }

void ModelLoss::train(Step& step, GraphLearner& learner, const Inputs& inputs_of) const {
  const auto counts = static_cast<std::int64_t>(training_.counts());
  const at::Tensor divisors =
      counts == 0 ? at::Tensor()
                  : step.counts([&](const Batch& batch) { return counted(learner, inputs_of(batch)); },
                                {learner.store.members(), counts},
                                needs_labels() ? Step::IfNone::kChangeNothing : Step::IfNone::kUpdate);
  const auto terms_of = [&](const Tensors& outputs, std::int64_t member, std::int64_t samples) {
    LossTerms terms;
    for (std::int64_t count = 0; const TermKind kind : training_.terms) {
      const at::Tensor value = upcast(outputs[terms.size()]);
      terms.push_back(kind == TermKind::kSumOverCount ? LossTerm{value, divisors[member][count++]}
                      : kind == TermKind::kSum
                          ? LossTerm{value, 1.0}
                          : LossTerm{times_samples(value, samples), static_cast<double>(step.global_size())});
    }
    return terms;
  };
  step.update(learner, [&](const Batch& batch, int chunk) {
    std::vector<LossTerms> losses;
    const std::vector<Tensors> members = learner.train(chunk, inputs_of(batch));
    losses.reserve(members.size());
    for (const Tensors& outputs : members)
      losses.push_back(
          terms_of(outputs, (chunk * std::ssize(members)) + std::ssize(losses), batch[0].size(0)));
    return losses;
  });
}

bool ModelLoss::lacks_labels(const GraphLearner& learner, const Tensors& inputs) {
  return counted(learner, inputs).eq(0).all().item<bool>();
}

at::Tensor ModelLoss::summed_over_samples(const Tensors& outputs, std::int64_t samples) const {
  at::Tensor sum = outputs[0].new_zeros({});
  for (std::size_t i = 0; i < evaluation_.terms.size(); ++i) {
    if (const TermKind kind = evaluation_.terms[i]; kind != TermKind::kSumOverCount)
      sum = sum + (kind == TermKind::kSum ? outputs[i] : times_samples(outputs[i], samples));
  }
  return sum;
}

// The result has each counted term's sum, then their counts, and then the scores.
Tensors ModelLoss::other_sums(const Tensors& outputs) const {
  Tensors others;
  for (std::size_t i = 0; others.size() < sums(); ++i) {
    if (i >= evaluation_.terms.size() || evaluation_.terms[i] == TermKind::kSumOverCount)
      others.push_back(outputs[i]);
  }
  return others;
}

std::size_t ModelLoss::sums() const {
  return (2 * evaluation_.counts()) + (evaluation_.has_scores ? kScores : 0);
}

double ModelLoss::mean_of_the_rest(std::span<const double> sums) const {
  const std::span counts = sums.subspan(evaluation_.counts(), evaluation_.counts());
  if (has_only_counted_terms(evaluation_) && std::ranges::count(counts, 0) == std::ssize(counts)) return NAN;
  double mean = 0;
  for (std::size_t i = 0; i < counts.size(); ++i) mean += counts[i] != 0 ? sums[i] / counts[i] : 0;
  return mean;
}

void ModelLoss::report(std::span<const double> sums, Evaluation& evaluation) const {
  if (!evaluation_.has_scores) return;
  const std::span scores = sums.last(kScores);
  if (evaluation_.scores_tokens) {
    const double perplexity = std::exp(scores[0] / scores[2]);
    evaluation.metrics.push_back({"perplexity", perplexity, Goal::kLower});
    evaluation.summary += fmt::format("  perplexity {:.5g}", perplexity);
  }
  add_accuracy(evaluation, scores[1], scores[2]);
  evaluation.metrics.push_back({"labels", static_cast<std::int64_t>(scores[2])});
  evaluation.rank_by("loss");
}

}  // namespace lockstep
