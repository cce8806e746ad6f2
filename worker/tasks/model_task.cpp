#include "worker/tasks/model_task.h"

#include <ATen/ops/stack.h>

#include <algorithm>
#include <numeric>

#include "base/names.h"
#include "base/text.h"

namespace lockstep {
namespace {

bool fits(const Port& given, const Port& wanted) {
  if (is_floating(given.type) && !is_floating(wanted.type)) return false;
  const auto single = [](const Shape& shape) { return std::ranges::count(shape, 1) == std::ssize(shape); };
  return (single(given.shape) && single(wanted.shape)) ||
         std::ranges::equal(given.shape, wanted.shape,
                            [](std::int64_t a, std::int64_t b) { return a == b || b < 0; });
}

// By name, unless only one reading is possible.
std::vector<std::size_t> match_inputs(const Signature& model, const Input& data) {
  std::vector<Port> offered = data.inputs();
  std::vector<std::size_t> sources;
  std::vector<std::string> wanted_names;
  const bool takes_target = model.returns_loss && data.target();
  const std::size_t target = offered.size();
  for (const Port& port : model.inputs) {
    const auto named = std::ranges::find(offered, to_lower(port.name), &Port::name);
    sources.push_back(named - offered.begin());
    wanted_names.push_back(port.name);
  }
  if (offered.size() == 1 && std::ranges::count(sources, 0) == 0) sources[0] = 0;
  if (offered.size() > 1 && offered[0].name.empty() &&
      sources.size() == offered.size() + (takes_target ? 1 : 0))
    std::iota(sources.begin(), sources.end(), 0);
  if (std::ranges::count(sources, target) > (takes_target ? 1 : 0)) {
    std::vector<std::string> names;
    names.reserve(offered.size());
    for (const Port& port : offered) names.push_back(port.name.empty() ? "one input" : port.name);
    throw bad_input("the model takes ({}), but the data has ({}); name each array after its input",
                    fmt::join(wanted_names, ", "), fmt::join(names, ", "));
  }

  if (const auto& port = data.target()) offered.push_back(*port);
  for (std::size_t i = 0; i < sources.size(); ++i) {
    const Port& given = offered[sources[i]];
    const Port& wanted = model.inputs[i];
    if (fits(given, wanted)) continue;
    throw bad_input("the model's input '{}' takes samples of {} {}, but the data has {} {}", wanted.name,
                    name_of(wanted.type), wanted.shape, name_of(given.type), given.shape);
  }
  return sources;
}

std::int64_t count_outputs(const std::optional<Signature>& model, const Input& data, TargetUse use) {
  if (model) return model->prediction && !model->prediction->shape.empty() ? model->prediction->shape[0] : 1;
  if (use == TargetUse::kClasses && data.classes() == 0) throw bad_input("this data set needs --num_classes");
  const auto& target = data.target();
  return use != TargetUse::kNumbers && data.classes() > 0 ? data.classes()
         : target                                         ? count_elements(target->shape)
                                                          : 1;
}

Model make_model(const Context& context, const Input& data, std::int64_t outputs) {
  if (context.imported != nullptr) return *context.imported;
  const TaskConfig& task = context.config.task();
  if (data.inputs().size() != 1)
    throw bad_input("--model {} takes one input, but the data has {}", task.model(), data.inputs().size());
  return find_named(context.registry.models, "model", task.model())
      .make({task, data.inputs()[0].shape, outputs});
}

}  // namespace

ModelTask::ModelTask(const Context& context, TargetUse use)
    : context_(context),
      input_(context, use),
      signature_(context.imported != nullptr ? context.imported->signature : std::nullopt),
      sources_(signature_ ? match_inputs(*signature_, input_) : std::vector<std::size_t>()),
      outputs_(count_outputs(signature_, input_, use)),
      learner_(make_model(context, input_, outputs_), context) {}

Tensors ModelTask::model_inputs(const Sample& sample) const {
  const at::ScalarType real = weight_type(context_.config);
  if (!signature_) {
    const at::Tensor& only = sample.inputs[0];
    return {(only.dim() == 1 ? only.unsqueeze(1) : only).to(real)};
  }
  // A model may write to its inputs, and the next group needs them too.
  const bool copy = learner_.replica.groups() > 1;
  Tensors inputs;
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    const Port& port = signature_->inputs[i];
    at::Tensor tensor = sources_[i] < sample.inputs.size() ? sample.inputs[sources_[i]] : sample.target;
    if (tensor.dim() != std::ssize(port.shape) + 1) {
      Shape shape(port.shape.size() + 1, 1);
      shape[0] = tensor.size(0);
      tensor = tensor.reshape(shape);
    }
    inputs.push_back(
        tensor.to(is_floating(port.type) ? real : scalar_type(port.type), /*non_blocking=*/false, copy));
  }
  return inputs;
}

ModelTask::Result ModelTask::result_of(const Tensors& outputs, const Sample& sample, bool training) const {
  // A sum over a large batch can overflow 16 bits.
  const auto wide = [](const at::Tensor& tensor) {
    return tensor.element_size() < 4 ? tensor.to(at::kFloat) : tensor;
  };
  if (!signature_ || !signature_->returns_loss) {
    const at::Tensor prediction = wide(outputs[0]);
    return {loss(prediction, sample.target, training), prediction};
  }
  const std::int64_t samples = sample.inputs[0].size(0);
  const at::Tensor mean = samples > 0 ? wide(outputs[0]) : wide(outputs[0]).nan_to_num();
  return {mean * samples, signature_->prediction ? wide(outputs.at(1)) : at::Tensor()};
}

void ModelTask::train(Step& step) {
  const Replica& replica = learner_.replica;
  step.update(learner_, [&](const Tensors& batch, int group) {
    const Sample sample = input_.prepare(batch, Split::kTrain, replica.channels_last());
    std::vector<LossTerms> losses;
    for (const Tensors& outputs : replica.train(group, model_inputs(sample)))
      losses.push_back({{result_of(outputs, sample, true).loss, static_cast<double>(step.global_size())}});
    return losses;
  });
}

at::Tensor ModelTask::evaluate(const Tensors& batch, Split split) {
  const Replica& replica = learner_.replica;
  const Sample sample = input_.prepare(batch, split, replica.channels_last());
  Tensors all;
  for (int group = 0; group < replica.groups(); ++group) {
    for (const Tensors& outputs : replica.evaluate(group, model_inputs(sample))) {
      const Result result = result_of(outputs, sample, false);
      all.push_back(result.loss.new_full({}, batch[0].size(0), at::kDouble));
      all.push_back(result.loss.to(at::kDouble));
      for (const at::Tensor& sum : measure(result.prediction, sample.target))
        all.push_back(sum.to(at::kDouble));
    }
  }
  return at::stack(all);
}

Evaluation ModelTask::summarise(std::span<const double> sums) const {
  const double count = sums[0];
  const double mean = sums[1] / count;
  Evaluation evaluation{.metrics = {{"loss", mean}, {"count", static_cast<std::int64_t>(count)}},
                        .summary = fmt::format("test loss {:.4f}", mean),
                        .score = -mean};
  report(sums.subspan(2), count, evaluation);
  return evaluation;
}

}  // namespace lockstep
