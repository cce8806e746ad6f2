#include "worker/tasks/model_task.h"

#include <ATen/ops/stack.h>

#include <algorithm>
#include <numeric>

#include "base/names.h"
#include "base/text.h"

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

// By name, unless only one reading is possible.
std::vector<std::size_t> match_inputs(const Signature& model, const Input& data) {
  std::vector<IoSpec> offered = data.inputs();
  std::vector<std::size_t> sources;
  std::vector<std::string> wanted_names;
  const bool takes_target = model.returns_loss && data.target();
  const std::size_t target = offered.size();
  for (const IoSpec& io : model.inputs) {
    const auto named = std::ranges::find(offered, to_lower(io.name), &IoSpec::name);
    sources.push_back(named - offered.begin());
    wanted_names.push_back(io.name);
  }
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
    const IoSpec& given = offered[sources[i]];
    const IoSpec& wanted = model.inputs[i];
    if (fits(given, wanted)) continue;
    throw bad_input("the model's input '{}' takes samples of {} {}, but the data has {} {}", wanted.name,
                    name_of(wanted.type), wanted.shape, name_of(given.type), given.shape);
  }
  return sources;
}

std::int64_t count_outputs(const Signature* model, const Input& data, TargetUse use) {
  if (model != nullptr)
    return model->prediction && !model->prediction->shape.empty() ? model->prediction->shape[0] : 1;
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
  return context.registry.make_model({task, data.inputs()[0].shape, outputs}, "");
}

}  // namespace

ModelTask::ModelTask(const Context& context, TargetUse use, const OpenSource& open)
    : OneModelTask(context),
      input_(context, use, open),
      sources_(signature() != nullptr ? match_inputs(*signature(), input_) : std::vector<std::size_t>()),
      outputs_(count_outputs(signature(), input_, use)) {
  start(input_.datasets(), make_model(context, input_, outputs_));
}

Tensors ModelTask::model_inputs(const Tensors& batch, Split split) const {
  const Sample sample = input_.prepare(batch, split, replica().channels_last());
  const at::ScalarType real = context().weight_type();
  if (signature() == nullptr) {
    const at::Tensor& only = sample.inputs[0];
    return {(only.dim() == 1 ? only.unsqueeze(1) : only).to(real)};
  }
  // A model may write to its inputs, and the next chunk needs them too.
  const bool copy = replica().vmap_chunks() > 1;
  Tensors inputs;
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    const IoSpec& io = signature()->inputs[i];
    at::Tensor tensor = sources_[i] < sample.inputs.size() ? sample.inputs[sources_[i]] : sample.target;
    if (tensor.dim() != std::ssize(io.shape) + 1) {
      Shape shape = io.shape;
      shape.insert(shape.begin(), tensor.size(0));
      tensor = tensor.reshape(shape);
    }
    inputs.push_back(
        tensor.to(is_floating(io.type) ? real : scalar_type(io.type), /*non_blocking=*/false, copy));
  }
  return inputs;
}

at::Tensor ModelTask::summed_loss(const Tensors& results, const Tensors& batch, bool training) const {
  if (!returns_loss()) return loss(results[0], input_.target_of(batch), training);
  const std::int64_t samples = batch[0].size(0);
  return (samples > 0 ? results[0] : results[0].nan_to_num()) * samples;
}

Tensors ModelTask::summed_measures(const Tensors& results, const Tensors& batch) const {
  if (!returns_loss()) return measure(results[0], input_.target_of(batch));
  return measure(signature()->prediction ? results.at(1) : at::Tensor(), input_.target_of(batch));
}

}  // namespace lockstep
