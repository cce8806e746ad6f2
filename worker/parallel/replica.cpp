#include "worker/parallel/replica.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "base/checksum.h"
#include "base/names.h"
#include "base/random.h"
#include "loader/sample_order.h"
#include "worker/parallel/sync_batch_norm.h"

namespace lockstep {
namespace {

constexpr std::int64_t kAlignment = 64;  // elements: enough for any vector load and for cuDNN

Shape strides_for(const TensorSpec& spec, bool channels_last) {
  if (channels_last && spec.shape.size() == 4) return c10::get_channels_last_strides_2d(spec.shape);
  const auto strides = c10::contiguous_strides(spec.shape);
  return {strides.begin(), strides.end()};
}

// Backward finishes a parameter at the node that first reads it, so that order is the reverse of first use.
// Parameters that the training graph never reads come last, where they hold up no bucket.
void sort_for_backward(std::vector<const TensorSpec*>& specs, const Graph& graph) {
  std::vector<int> first_use(graph.value_count, -1);
  int uses = 0;
  for (const Node& node : graph.nodes) {
    for (const Value value : node.inputs()) {
      if (first_use[value.index] < 0) first_use[value.index] = uses++;
    }
  }
  std::ranges::stable_sort(specs, std::greater(), [&](const TensorSpec* spec) {
    const auto value = graph.tensors.find(spec->name);
    return value == graph.tensors.end() ? -1 : first_use[value->second.index];
  });
}

at::Tensor first_values(const TensorSpec& spec, std::int64_t seed, std::string_view prefix) {
  const auto name = static_cast<std::int64_t>(Checksum().add(prefix).add(spec.name).value());
  const at::Generator generator =
      at::detail::createCPUGenerator(Random(Purpose::kWeights, {seed, name}).next());
  const at::Tensor values = at::empty(spec.shape, at::kFloat);  // so that both dtypes start alike
  switch (spec.init.kind) {
    case Init::Kind::kUniform: return values.uniform_(-spec.init.scale, spec.init.scale, generator);
    case Init::Kind::kNormal: return values.normal_(0, spec.init.scale, generator);
    case Init::Kind::kConstant: break;
  }
  return values.fill_(spec.init.scale);
}

}  // namespace

// Not a view to autograd: views share a version counter, so one BatchNorm's update would seem to have
// changed every tensor that backward has saved.
at::Tensor Slot::view_in(const at::Tensor& flat) const {
  return flat.as_strided(shape, strides, flat.storage_offset() + offset).variable_data();
}

Replica::Replica(const Model& model, const Context& context) : context_(context), specs_(model.tensors) {
  std::vector<const TensorSpec*> parameters;
  std::vector<const TensorSpec*> buffers;
  std::vector<const TensorSpec*> counters;
  std::vector<std::string> names;
  for (const TensorSpec& spec : specs_) {
    tensors_.push_back({spec.name, {}});
    const bool is_parameter = spec.role == TensorSpec::Role::kParameter;
    if (is_parameter) names.push_back(spec.name);
    (is_parameter                             ? parameters
     : spec.role == TensorSpec::Role::kBuffer ? buffers
                                              : counters)
        .push_back(&spec);
  }
  std::vector<const TensorSpec*> trained;
  std::vector<const TensorSpec*> frozen;
  const auto is_frozen = select_by_patterns(names, context.config.task().freeze(), "--freeze");
  for (std::size_t i = 0; i < parameters.size(); ++i)
    (is_frozen[i] ? frozen : trained).push_back(parameters[i]);
  if (trained.empty()) throw bad_input("the model has no parameter left to train");
  sort_for_backward(trained, model.training);

  const auto lay_out = [&](const std::vector<const TensorSpec*>& group, at::ScalarType type,
                           std::int64_t alignment, at::Tensor& flat) {
    std::vector<Slot> slots;
    std::int64_t end = 0;
    for (const TensorSpec* spec : group) {
      slots.push_back({spec->name, spec->shape, strides_for(*spec, context.config.runtime().channels_last()),
                       end, c10::multiply_integers(spec->shape)});
      end += divide_up(slots.back().length, alignment) * alignment;
    }
    flat = flat_zeros(context, end, type);
    for (std::size_t i = 0; i < slots.size(); ++i)
      tensors_[group[i] - specs_.data()].tensor = slots[i].view_in(flat);
    return slots;
  };
  const at::ScalarType type = weight_type(context.config);
  slots_ = lay_out(trained, type, kAlignment, weights_);
  lay_out(frozen, type, kAlignment, frozen_);
  lay_out(buffers, type, kAlignment, buffers_);
  lay_out(counters, at::kLong, 1, counters_);
  for (const TensorSpec* spec : trained)
    parameters_.push_back(tensors_[spec - specs_.data()].tensor.requires_grad_());

  const BoundOperators bound{{std::string(kSyncBatchNorm), sync_batch_norm(context)}};
  const bool pooled = context.config.runtime().sync_batchnorm() && context.peers.size() > 1;
  training_ = std::make_unique<Executor>(pooled ? with_sync_batch_norm(model.training) : model.training,
                                         tensors_, bound);
  evaluation_ = std::make_unique<Executor>(model.evaluation, tensors_, bound);
}

void Replica::initialise(std::int64_t seed, std::string_view prefix) {
  for (std::size_t i = 0; i < specs_.size(); ++i)
    tensors_[i].tensor.detach().copy_(first_values(specs_[i], seed, prefix));
}

Tensors Replica::train(const Tensors& inputs) const {
  return training_->run(inputs, [this](const Node&, const at::Tensor&) { context_.activity.pulse().beat(); });
}

Tensors Replica::evaluate(const Tensors& inputs) const {
  return evaluation_->run(inputs, [this](const Node& node, const at::Tensor& output) {
    context_.activity.pulse().beat();
    if (!single_value_batch_norm_ && node.op == "aten::batch_norm" && output.numel() == output.size(1)) {
      single_value_batch_norm_ = node.module;
    }
  });
}

at::ScalarType weight_type(const Config& config) {
  return config.runtime().dtype() == "float64" ? at::kDouble : at::kFloat;
}

at::Tensor flat_zeros(const Context& context, std::int64_t length, at::ScalarType type) {
  return tensor_over(context.peers.allocate(length * at::elementSize(type)), {length}, type,
                     context.device.where())
      .zero_();
}

std::vector<bool> select_by_patterns(const std::vector<std::string>& names,
                                     const google::protobuf::RepeatedPtrField<std::string>& patterns,
                                     std::string_view flag) {
  std::vector<bool> selected(names.size());
  for (const std::string& pattern : patterns) {
    bool found = false;
    for (std::size_t i = 0; i < names.size(); ++i) {
      if (matches(names[i], pattern) || names[i].starts_with(pattern + ".")) selected[i] = found = true;
    }
    if (!found)
      throw bad_input("{}: '{}' matches no parameter; the nearest is '{}'", flag, pattern,
                      nearest_name(pattern, names));
  }
  return selected;
}

}  // namespace lockstep
