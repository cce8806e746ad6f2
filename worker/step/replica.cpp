#include "worker/step/replica.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <c10/util/strides.h>

#include <algorithm>

#include "base/checksum.h"
#include "base/log.h"
#include "base/names.h"
#include "base/random.h"
#include "proto/members.h"
#include "worker/compile/gpu_support.h"
#include "worker/compile/own_kernels.h"
#include "worker/compile/substitutes/substitutes.h"
#include "worker/compile/sync_batch_norm.h"
#include "worker/compile/vmap/vmap.h"

namespace lockstep {
namespace {

using Role = TensorSpec::Role;

Shape strides_for(const TensorSpec& spec, bool channels_last) {
  if (channels_last && spec.shape.size() == 4) return c10::get_channels_last_strides_2d(spec.shape);
  return row_major_strides(spec.shape);
}

// Backward finishes a parameter at the node that first reads it, so that order is the reverse of first use.
// Parameters that the training graph never reads come last, where they hold up no bucket.
std::map<std::string, int> first_uses(const Graph& graph) {
  std::vector<int> by_value(graph.value_count, 0);
  int uses = 0;
  for (const Node& node : graph.nodes) {
    for (const Value value : node.inputs()) {
      if (by_value[value.index] == 0) by_value[value.index] = ++uses;
    }
  }
  std::map<std::string, int> by_name;
  for (const auto& [name, value] : graph.tensors) by_name[name] = by_value[value.index];
  return by_name;
}

std::set<std::string> frozen_by_flag(const Model& model, const TaskConfig& task, const std::string& prefix) {
  std::vector<std::string> names;
  for (const TensorSpec& spec : model.tensors) {
    if (spec.role != Role::kParameter) continue;
    names.push_back(spec.name);
    names.insert(names.end(), spec.aliases.begin(), spec.aliases.end());
  }
  return select_names(names, {task.freeze().begin(), task.freeze().end()}, "--freeze", "parameter", prefix);
}

std::set<std::string> unfused_modules(const Model& model, const RuntimeConfig& runtime,
                                      const std::string& prefix) {
  std::vector<std::string> modules;
  modules.reserve(model.training.nodes.size());
  for (const Node& node : model.training.nodes) modules.push_back(node.module);
  return select_names(modules, {runtime.unfused().begin(), runtime.unfused().end()}, "--unfused", "module",
                      prefix);
}

at::Tensor first_values(const TensorSpec& spec, std::int64_t seed, std::string_view prefix) {
  if (spec.stored) return to_tensor(*spec.stored);
  const auto name = static_cast<std::int64_t>(Checksum().add(prefix).add(spec.name).value());
  const at::Generator generator =
      at::detail::createCPUGenerator(Random(Purpose::kWeights, {seed, name}).next());
  const at::Tensor values = at::empty(spec.shape, at::kFloat);  // so that both dtypes start alike
  switch (spec.init.kind) {
    case Init::Kind::kUniform: return values.uniform_(-spec.init.scale, spec.init.scale, generator);
    case Init::Kind::kNormal: return values.normal_(spec.init.mean, spec.init.scale, generator);
    case Init::Kind::kConstant: break;
  }
  return values.fill_(spec.init.scale);
}

bool wants_vmap(const Model& model, const Context& context) {
  const std::string& fusion = context.config.runtime().fusion();
  // One model already fills a core, and one member's activations fit its cache better than all members' do.
  if (fusion == "off" || (fusion == "auto" && !context.device.is_gpu())) return false;
  if (model.needs_default_strides)
    log::info("the model depends on its tensors' strides, so its members can't be fused");
  return !model.needs_default_strides;
}

void refuse_what_a_gpu_cannot_run(const Model& model, const std::vector<Slot>& trained, bool deterministic) {
  refuse_missing_cuda_kernels(model.training);
  refuse_missing_cuda_kernels(model.evaluation);
  if (!deterministic) return;
  std::set<std::string> names;
  for (const Slot& slot : trained) names.insert(slot.name);
  refuse_nondeterministic_backward(model.training, names);
}

BoundOperators bound_operators(const Context& context) {
  BoundOperators bound = own_kernels();
  bound[std::string(kSyncBatchNorm)] = sync_batch_norm(context);
  bound.merge(layered_rnns());
  if (!context.device.is_gpu()) return bound;
  bound.merge(masked_assignments());
  if (context.config.runtime().deterministic()) bound.merge(deterministic_pooling());
  return bound;
}

}  // namespace

struct Replica::Entry {
  TensorSpec spec;
  Kind kind = kKinds;  // none, for a constant
  std::size_t slot = 0;
  at::Tensor constant;
};

struct Replica::Runner {
  Executor executor;
  std::unique_ptr<Vmap> vmap;

  std::vector<Tensors> run(Tensors inputs, Feed feed, const Vmap::Observer& observer) const {
    if (vmap)
      return vmap->run(executor, inputs, feed == Feed::kShared ? Stacking::kShared : Stacking::kLeading,
                       observer);
    for (at::Tensor& input : inputs) input = feed == Feed::kShared ? input : input.squeeze(0);
    return {executor.run(inputs, [&](const Node& node, const Operator& op, Stack& stack) {
      op.call(stack);
      observer(node, stack);
    })};
  }
};

Replica::Replica(const Model& model, const Context& context, std::string prefix)
    : context_(context),
      prefix_(std::move(prefix)),
      members_(member_count(context.config)),
      vmapped_(members_ > 1 && wants_vmap(model, context)),
      channels_last_(context.config.runtime().channels_last() && !model.needs_default_strides),
      unfused_(unfused_modules(model, context.config.runtime(), prefix_)) {
  lay_out(model);
  if (context.device.is_gpu())
    refuse_what_a_gpu_cannot_run(model, slots(), context.config.runtime().deterministic());
  if (context.config.trainer().ema_decay() > 0) {
    Flats& average = average_.emplace(live_);
    for (const Kind kind : {kWeights, kBuffers})
      average[kind] = flat_zeros(context, live_[kind].numel(), live_[kind].scalar_type());
  }
  for (const Slot& slot : slots()) {
    for (int chunk = 0; chunk < vmap_chunks(); ++chunk)
      leaves_.push_back({slot.view_in(weights(), members_of(chunk)).requires_grad_(), members_of(chunk)});
  }
  const bool pooled = context.config.runtime().sync_batchnorm() && context.peers.size() > 1;
  training_ = make_runners(pooled ? with_sync_batch_norm(model.training) : model.training, live_, true);
  evaluation_ = make_runners(model.evaluation, average_.value_or(live_), false);
}

Replica::~Replica() = default;

void Replica::lay_out(const Model& model) {
  const std::set<std::string> frozen = frozen_by_flag(model, context_.config.task(), prefix_);
  const auto is_frozen = [&](const std::string& name) { return frozen.contains(name); };
  for (const TensorSpec& spec : model.tensors) {
    Entry& entry = entries_.emplace_back(spec);
    switch (spec.role) {
      case Role::kParameter:
        entry.kind =
            is_frozen(spec.name) || std::ranges::any_of(spec.aliases, is_frozen) ? kFrozen : kWeights;
        break;
      case Role::kFrozen:
        if (spec.in_state_dict) {
          entry.kind = kFrozen;
        } else {  // no checkpoint can give the members different values
          entry.constant = first_values(spec, 0, "")
                               .contiguous()
                               .to(context_.device.where(), weight_type(context_.config));
        }
        break;
      case Role::kBuffer: entry.kind = kBuffers; break;
      case Role::kCounter: entry.kind = kCounters; break;
      case Role::kConstant:
        entry.constant = first_values(spec, 0, "").contiguous().to(context_.device.where());
    }
  }

  std::vector<Entry*> order;
  for (Entry& entry : entries_) {
    if (entry.kind != kKinds) order.push_back(&entry);
  }
  auto uses = first_uses(model.training);
  std::ranges::stable_sort(order, std::greater(), [&](const Entry* entry) { return uses[entry->spec.name]; });
  std::array<std::int64_t, kKinds> ends{};
  for (Entry* entry : order) {
    const TensorSpec& spec = entry->spec;
    const std::int64_t length = count_elements(spec.shape);
    const std::int64_t alignment = entry->kind == kCounters ? 1 : kAlignment;
    entry->slot = slots_[entry->kind].size();
    slots_[entry->kind].push_back(
        {spec.name, spec.shape, strides_for(spec, channels_last_), ends[entry->kind], length});
    ends[entry->kind] += divide_up(length * members_, alignment) * alignment;
  }
  if (slots().empty()) throw bad_input("the model has no parameter left to train");
  const std::int64_t whole_shards = kAlignment * context_.peers.size();
  ends[kWeights] = divide_up(ends[kWeights], whole_shards) * whole_shards;
  for (int kind = 0; kind < kKinds; ++kind)
    live_[kind] =
        flat_zeros(context_, ends[kind], kind == kCounters ? at::kLong : weight_type(context_.config));
}

std::vector<Replica::Runner> Replica::make_runners(Graph graph, const Flats& flats, bool with_gradients) {
  const bool ours =
      context_.config.runtime().own_kernels() && !context_.device.is_gpu() && !vmapped_ && channels_last_;
  const auto shared_graph =
      std::make_shared<const Graph>(ours ? with_own_kernels(std::move(graph)) : std::move(graph));
  const BoundOperators bound = bound_operators(context_);
  std::vector<Runner> runners;
  for (int chunk = 0; chunk < vmap_chunks(); ++chunk) {
    NamedTensors tensors;
    std::set<std::string> constants;
    for (const Entry& entry : entries_) {
      if (entry.kind == kKinds) constants.insert(entry.spec.name);
      tensors.push_back({entry.spec.name, with_gradients && entry.kind == kWeights
                                              ? leaves(entry.slot)[chunk].parameter
                                              : view(entry, flats, members_of(chunk))});
    }
    runners.push_back(
        {Executor(shared_graph, tensors, bound, weights().options()),
         vmapped_ ? std::make_unique<Vmap>(*shared_graph, members_, constants, unfused_) : nullptr});
  }
  return runners;
}

at::Tensor Replica::view(const Entry& entry, const Flats& flats, Range members) const {
  return entry.kind == kKinds ? entry.constant
                              : slots_[entry.kind][entry.slot].view_in(flats[entry.kind], members);
}

NamedTensors Replica::named(const Flats& flats, int member, bool in_state_dict) const {
  NamedTensors tensors;
  for (const Entry& entry : entries_) {
    const bool changes = entry.kind == kWeights || entry.kind == kBuffers || entry.kind == kCounters;
    if (entry.spec.in_state_dict != in_state_dict || (!in_state_dict && !changes)) continue;
    const at::Tensor tensor = view(entry, flats, {member, 1});
    tensors.push_back({entry.spec.name, tensor});
    for (const std::string& alias : entry.spec.aliases) tensors.push_back({alias, tensor});
  }
  return tensors;
}

NamedTensors Replica::extra_state(int member) const {
  NamedTensors tensors = named(live_, member, false);
  if (!average_) return tensors;
  for (const Kind kind : {kWeights, kBuffers}) {
    for (const Slot& slot : slots_[kind])
      tensors.push_back({slot.name + ".average", slot.view_in((*average_)[kind], member)});
  }
  return tensors;
}

Tensors Replica::flat_buffers() const {
  Tensors buffers(live_.begin(), live_.end());
  if (average_) buffers.insert(buffers.end(), {(*average_)[kWeights], (*average_)[kBuffers]});
  for (const Entry& entry : entries_) {
    if (entry.kind == kKinds) buffers.push_back(entry.constant);
  }
  return buffers;
}

void Replica::initialise(int member, std::int64_t seed) {
  for (const Entry& entry : entries_)
    view(entry, live_, {member, 1}).copy_(first_values(entry.spec, seed, prefix_));
}

void Replica::restart_average() {
  if (!average_) return;
  for (const Kind kind : {kWeights, kBuffers}) (*average_)[kind].copy_(live_[kind]);
}

void Replica::update_average() {
  if (!average_) return;
  for (const Kind kind : {kWeights, kBuffers})
    (*average_)[kind].lerp_(live_[kind], 1 - context_.config.trainer().ema_decay());
}

std::vector<Tensors> Replica::train(int chunk, const Tensors& inputs, Feed feed) const {
  return training_[chunk].run(inputs, feed,
                              [this](const Node&, const Stack&) { context_.activity.heartbeat().beat(); });
}

std::vector<Tensors> Replica::forward_frozen(int chunk, const Tensors& inputs, Feed feed) {
  if (frozen_.empty()) {
    Flats flats = live_;
    for (const Kind kind : {kBuffers, kCounters})
      flats[kind] = live_[kind].clone();  // written, and never read
    frozen_ = make_runners(training_[0].executor.graph(), flats, false);
  }
  return frozen_[chunk].run(inputs, feed,
                            [this](const Node&, const Stack&) { context_.activity.heartbeat().beat(); });
}

std::vector<Tensors> Replica::evaluate(int chunk, const Tensors& inputs, Feed feed) const {
  return evaluation_[chunk].run(inputs, feed, [this](const Node& node, const Stack& results) {
    context_.activity.heartbeat().beat();
    if (probe_ == nullptr || results.empty() || !results[0].isTensor()) return;
    const at::Tensor& output = results[0].toTensor();
    if (!output.is_view()) probe_->bytes_per_sample += output.numel() * output.element_size();
    const std::int64_t channels = node.op == "aten::batch_norm" ? output.size(1) : -1;
    if (!probe_->single_value_batch_norm && output.numel() == channels)
      probe_->single_value_batch_norm = node.module;
  });
}

}  // namespace lockstep
