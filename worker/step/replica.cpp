#include "worker/step/replica.h"

#include <algorithm>

#include "base/log.h"
#include "base/names.h"
#include "base/text.h"

namespace lockstep {
namespace {

StoreSettings fitted_to(const Model& model, StoreSettings settings) {
  if (!model.needs_default_strides) return settings;
  if (settings.vmapped) log::info("the model depends on its tensors' strides, so its members can't be fused");
  settings.vmapped = settings.channels_last = false;
  return settings;
}

PassObserver graph_printer(std::string graph) {
  return [graph = std::move(graph), before = std::string()](std::string_view pass,
                                                            const BoundGraph& bound) mutable {
    std::string text = to_text(bound);
    const std::string title = before.empty() ? "as given" : fmt::format("after {}", pass);
    if (text == before) return log::info("{} graph {}: unchanged", graph, title);
    log::info("{} graph {}:\n{}", graph, title, trim(text));
    before = std::move(text);
  };
}

}  // namespace

Replica::Replica(const Model& model, const Rank& rank, const ReplicaSettings& settings,
                 std::string name_prefix)
    : ParameterStore(model, rank, fitted_to(model, settings.store), std::move(name_prefix)),
      rank_(rank),
      training_tensors_(model.training.tensors),
      draws_in_evaluation_(draws_noise(model.evaluation)) {
  if (settings.ema.decay > 0) average_.emplace(*this, rank, settings.ema);
  const auto printer = [&](const char* graph) {
    return settings.print_graphs ? graph_printer(prefix() + graph) : PassObserver();
  };

  CompileOptions options = compile_options(model, settings);
  evaluation_ = compile(model.evaluation, options, printer("evaluation"));
  evaluated_ = views_for(model.evaluation.tensors, evaluated_flats());

  for (const Slot& slot : slots()) options.trained.insert(slot.name);
  if (settings.sync_batch_norm && rank.peers.size() > 1)
    options.sync_batch_norm = [rank](const at::Tensor& sums) { rank.all_reduce(sums); };
  training_ = compile(model.training, options, printer("training"));
  trained_ = trainable_for(training_tensors_);
  if (!model.counting) return;
  counting_ = compile(*model.counting, options, printer("counting"));
  counted_ = views_for(model.counting->tensors, flats());
}

CompileOptions Replica::compile_options(const Model& model, const ReplicaSettings& settings) const {
  CompileOptions options{.weights = weights().options(),
                         .own_kernels = settings.own_kernels && channels_last(),
                         .deterministic = settings.deterministic,
                         .vmap_members = members() / vmap_chunks()};
  for (const NamedTensor& constant : constants()) options.shared.insert(constant.name);
  std::vector<std::string> modules;
  std::ranges::transform(model.training.nodes, std::back_inserter(modules), &Node::module);
  options.unfused = select_names(modules, settings.unfused, "--unfused", "module", prefix());
  return options;
}

std::vector<Tensors> Replica::run(Executable& executable, const Tensors& parameters, const Tensors& inputs,
                                  Feed feed) const {
  return executable.run(parameters, inputs, feed, [this](const Node& node, const Stack& results) {
    rank_.activity.heartbeat().beat();
    if (observer_) observer_(node, results);
  });
}

std::vector<Tensors> Replica::train(int chunk, const Tensors& inputs, Feed feed) const {
  return run(*training_, trained_[chunk], inputs, feed);
}

std::vector<Tensors> Replica::evaluate(int chunk, const Tensors& inputs, Feed feed) const {
  if (draws_in_evaluation_) rank_.device.seed(evaluation_seed_);
  return run(*evaluation_, evaluated_[chunk], inputs, feed);
}

std::vector<Tensors> Replica::count(int chunk, const Tensors& inputs) const {
  return run(*counting_, counted_[chunk], inputs, Feed::kShared);
}

std::vector<Tensors> Replica::forward_frozen(int chunk, const Tensors& inputs, Feed feed) {
  if (frozen_.empty()) {
    Flats scratch = flats();
    for (const Kind kind : {kBuffers, kCounters})
      scratch[kind] = scratch[kind].clone();  // written, and never read
    frozen_ = views_for(training_tensors_, scratch);
  }
  return run(*training_, frozen_[chunk], inputs, feed);
}

void Replica::restart_average() {
  if (average_) average_->restart();
}

void Replica::set_average_step(std::int64_t step) {
  if (average_) average_->set_step(step);
}

void Replica::update_average(const at::Tensor& only_if) {
  if (average_) average_->update(only_if);
}

NamedTensors Replica::extra_state(int member) const {
  NamedTensors tensors = non_persistent(member);
  if (average_) std::ranges::copy(average_->tensors(member), std::back_inserter(tensors));
  return tensors;
}

Tensors Replica::flat_buffers() const {
  Tensors all(flats().begin(), flats().end());
  if (average_) std::ranges::copy(average_->flat_buffers(), std::back_inserter(all));
  std::ranges::transform(constants(), std::back_inserter(all), &NamedTensor::tensor);
  return all;
}

}  // namespace lockstep
