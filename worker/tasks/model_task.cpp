#include "worker/tasks/model_task.h"

#include <ATen/ops/stack.h>

#include <algorithm>
#include <numeric>

#include "base/log.h"
#include "base/text.h"
#include "loader/python/source.h"
#include "proto/layers.h"

namespace lockstep {
namespace {

bool fits(const IoSpec& given, const IoSpec& wanted) {
  if (is_floating(given.type) && !is_floating(wanted.type)) return false;
  const auto squeezed = [](Shape shape) {
    std::erase(shape, 1);
    return shape;
  };
  return (squeezed(given.shape) == squeezed(wanted.shape) &&
          (given.shape.size() != wanted.shape.size() || squeezed(given.shape).empty())) ||
         std::ranges::equal(given.shape, wanted.shape,
                            [](std::int64_t a, std::int64_t b) { return a == b || b < 0; });
}

// Matches the model's inputs to the data's by name, unless only one match is possible.
std::vector<std::size_t> match_inputs(const Signature& model, const Input& data, bool predicts) {
  std::vector<IoSpec> offered = data.inputs();
  std::vector<std::size_t> sources;
  std::vector<std::string> wanted_names;
  const bool takes_target = model.returns_loss && (data.target() || predicts);
  const std::size_t target = offered.size();
  for (const IoSpec& io : model.inputs) {
    const auto named =
        std::ranges::find(offered, data.python() != nullptr ? io.name : to_lower(io.name), &IoSpec::name);
    sources.push_back(named - offered.begin());
    wanted_names.push_back(io.name);
  }
  // A model's own argument may be called "target" too.
  if (takes_target && model.inputs.back().name == kTargetField &&
      std::ranges::count(sources, sources.back()) > 1)
    sources.back() = target;
  if (offered.size() == 1 && std::ranges::count(sources, 0) == 0) sources[0] = 0;
  if (offered.size() > 1 && offered[0].name.empty() &&
      sources.size() == offered.size() + (takes_target ? 1 : 0))
    std::iota(sources.begin(), sources.end(), 0);
  if (std::ranges::count(sources, target) > (takes_target ? 1 : 0)) {
    std::vector<std::string> names;
    names.reserve(offered.size());
    for (const IoSpec& io : offered) names.push_back(io.name.empty() ? "one input" : io.name);
    throw bad_input("the model takes ({}), but the data has ({}); name each array after its input",
                    fmt::join(wanted_names, ", "), fmt::join(names, ", "));
  }

  if (const auto& io = data.target()) offered.push_back(*io);
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (sources[i] == offered.size()) continue;  // A prediction needs no target.
    const IoSpec& given = offered[sources[i]];
    const IoSpec& wanted = model.inputs[i];
    if (fits(given, wanted)) continue;
    throw bad_input("the model's input '{}' takes samples of {} {}, but the data has {} {}", wanted.name,
                    name_of(wanted.type), wanted.shape, name_of(given.type), given.shape);
  }
  return sources;
}

std::int64_t count_outputs(const Context& context, const Input& data, TargetUse use) {
  const Signature* model = context.signature();
  if (model != nullptr)
    return model->prediction && !model->prediction->shape.empty() ? model->prediction->shape[0] : 1;
  if (context.mode().predicts && context.resume != nullptr && context.resume->classes > 0)
    return context.resume->classes;
  if (use == TargetUse::kClasses && data.classes() == 0) throw bad_input("this data set needs --num_classes");
  const auto& target = data.target();
  return use != TargetUse::kNumbers && data.classes() > 0 ? data.classes()
         : target                                         ? count_elements(target->shape)
                                                          : 1;
}

// Returns zeros as the target of a loss that is discarded. Sizes that may vary follow the first input's.
at::Tensor stand_in_target(Shape shape, const at::Tensor& first) {
  for (std::int64_t dim = 0; dim < std::ssize(shape); ++dim) {
    if (shape[dim] < 0)
      shape[dim] = first.size(std::max<std::int64_t>(0, first.dim() - std::ssize(shape) + dim));
  }
  return first.new_zeros(shape);
}

Model make_model(const Context& context, const Input& data, std::int64_t outputs) {
  if (context.imported != nullptr) return *context.imported;
  const TaskConfig& task = context.config.task();
  if (data.inputs().size() != 1)
    throw bad_input("--model {} takes one input, but the data has {}", task.model(), data.inputs().size());
  return context.registry.make_model({task, data.inputs()[0].shape, outputs}, "");
}

}  // namespace

ModelTask::ModelTask(const Context& context, TargetUse use, const OpenSource& open,
                     const std::function<Graph(Graph)>& for_training, bool measures_prediction)
    : OneModelTask(context),
      input_(context, use, open),
      sources_(signature() != nullptr ? match_inputs(*signature(), input_, context.mode().predicts)
                                      : std::vector<std::size_t>()),
      outputs_(count_outputs(context, input_, use)),
      keeps_prediction_(measures_prediction || context.mode().predicts || ModelTask::has_user_metrics()) {
  if (ModelTask::has_user_metrics() && returns_loss() && !signature()->prediction)
    throw bad_input("metrics need the model's outputs, but it returns only its loss");
  Model model = make_model(context, input_, outputs_);
  // A task with classes or numbers has metrics of its own.
  if (returns_loss()) model_loss_.emplace(model, LossExtras{use == TargetUse::kAsStored, keeps_prediction_});
  if (returns_loss() && for_training) model.training = for_training(context.imported->training);
  if (model_loss_ && model_loss_->hides_a_term() && context.rank.host.rank() == 0 &&
      context.mode().reads_training_data) {
    log::warn(
        "the model's loss is a function of a mean cross-entropy, and no sum of such terms. It is computed "
        "for each micro-batch apart, so the rank count and --batch_size change it");
  }
  start(input_.datasets(), model);
}

void ModelTask::train(Step& step) {
  if (!model_loss_) return OneModelTask::train(step);
  model_loss_->train(step, learner(),
                     [this](const Batch& batch) { return model_inputs(batch, Split::kTrain); });
}

bool ModelTask::lacks_labels(const Batch& batch, Split split) {
  return model_loss_ ? ModelLoss::lacks_labels(learner(), model_inputs(batch, split))
                     : count(batch).eq(0).is_nonzero();
}

std::size_t ModelTask::evaluation_sums() const {
  return OneModelTask::evaluation_sums() + (model_loss_ ? model_loss_->sums() : 0);
}

Evaluation ModelTask::summarise(std::span<const double> sums) const {
  if (!model_loss_) return OneModelTask::summarise(sums);
  const std::span loss_sums = sums.last(model_loss_->sums());
  std::vector<double> usual(sums.begin(), loss_sums.begin());  // [samples, summed loss, measures...]
  usual[1] += usual[0] * model_loss_->mean_of_the_rest(loss_sums);
  Evaluation evaluation = OneModelTask::summarise(usual);
  model_loss_->report(loss_sums, evaluation);
  return evaluation;
}

Tensors ModelTask::model_inputs(const Batch& batch, Split split) const {
  return arranged(input_.prepare(batch.tensors, split, learner().store.channels_last()));
}

Tensors ModelTask::arranged(const Sample& sample) const {
  const at::ScalarType real = context().weight_type();
  if (signature() == nullptr) {
    const at::Tensor& only = sample.inputs[0];
    return {(only.dim() == 1 ? only.unsqueeze(1) : only).to(real)};
  }
  // A model may write to its inputs, and the next chunk needs them too.
  const bool copy = learner().store.vmap_chunks() > 1;
  Tensors inputs;
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    const IoSpec& io = signature()->inputs[i];
    at::Tensor tensor = sources_[i] < sample.inputs.size() ? sample.inputs[sources_[i]] : sample.target;
    Shape shape = io.shape;
    shape.insert(shape.begin(), sample.inputs[0].size(0));
    if (!tensor.defined()) tensor = stand_in_target(shape, sample.inputs[0]);
    if (tensor.dim() != std::ssize(shape)) tensor = tensor.reshape(shape);
    inputs.push_back(
        tensor.to(is_floating(io.type) ? real : scalar_type(io.type), /*non_blocking=*/false, copy));
  }
  return inputs;
}

at::Tensor ModelTask::summed_loss(const Tensors& results, const Batch& batch, bool training) const {
  return model_loss_ ? model_loss_->summed_over_samples(results, batch[0].size(0))
                     : loss(results[0], input_.target_of(batch.tensors), training);
}

at::Tensor ModelTask::prediction_in(const Tensors& results) const {
  return !returns_loss()                                ? results[0]
         : signature()->prediction && keeps_prediction_ ? results.back()
                                                        : at::Tensor();
}

Tensors ModelTask::summed_measures(const Tensors& results, const Batch& batch) const {
  Tensors sums = measure(prediction_in(results), input_.target_of(batch.tensors));
  if (model_loss_) std::ranges::copy(model_loss_->other_sums(results), std::back_inserter(sums));
  return sums;
}

Tensors ModelTask::predict(const Batch& batch) {
  Tensors predictions;
  for (int chunk = 0; chunk < learner().store.vmap_chunks(); ++chunk) {
    for (const Tensors& results : learner().evaluate(chunk, model_inputs(batch, Split::kEval)))
      predictions.push_back(upcast(prediction_in(results)));
  }
  return predictions;
}

bool ModelTask::has_user_metrics() const {
  return input_.python() != nullptr && input_.python()->has_metrics();
}

at::Tensor ModelTask::evaluate_keeping(const Batch& batch, Tensors& kept) {
  at::Tensor sums = evaluate_observing(
      batch, Split::kEval, [&](const Tensors& results) { kept.push_back(prediction_in(results)); });
  if (input_.target()) kept.push_back(batch.tensors.back());
  return sums;
}

std::vector<Metric> ModelTask::user_metrics(const ResultWriter& write) {
  std::vector<Metric> metrics;
  for (const auto& [name, value] :
       input_.python()->metrics(write, [this] { context().rank.activity.heartbeat().beat(); }))
    metrics.push_back({name, value});
  return metrics;
}

}  // namespace lockstep
