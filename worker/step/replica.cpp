#include "worker/step/replica.h"

#include <algorithm>

#include "base/log.h"
#include "base/names.h"
#include "base/text.h"
#include "worker/compile/inductor/cache.h"
#include "worker/compile/segments.h"
#include "worker/graph/structure.h"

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
      model_(model),
      settings_(settings),
      rank_(rank),
      recomputed_(modules_to_recompute(model, settings.recompute, prefix())),
      draws_in_evaluation_(draws_noise(model.evaluation)) {
  if (settings.ema.decay > 0) average_.emplace(*this, rank, settings.ema);
  if (!recomputed_.empty())
    log::info("backward recomputes {}: {}", count_of(std::ssize(recomputed_), "module"),
              some_of({recomputed_.begin(), recomputed_.end()}, 4));
  if (settings.compile && model.needs_default_strides)
    log::info("--compile leaves to the interpreter the whole model, which depends on its tensors' strides");
  compile_graphs();
  bind_tensors();
}

CompileOptions Replica::compile_options() const {
  CompileOptions options{.weights = weights().options(),
                         .native_kernels = settings_.native_kernels && channels_last(),
                         .joins_operators = settings_.native_kernels,
                         .mixed_precision = settings_.mixed_precision,
                         .deterministic = settings_.deterministic,
                         .vmap_members = members() / vmap_chunks(),
                         .shared = shared_names()};
  for (const auto& [name, tensor] : frozen()) {
    if (tensor.dtype() != weights().dtype()) options.half.insert(name);
  }
  std::vector<std::string> modules;
  std::ranges::transform(model_.training.nodes, std::back_inserter(modules), &Node::module);
  options.unfused = select_names(modules, settings_.unfused, "--unfused", "module", prefix());
  return options;
}

void Replica::compile_graphs() {
  const auto printer = [&](const char* graph) {
    return settings_.print_graphs ? graph_printer(prefix() + graph) : PassObserver();
  };
  CompileOptions options = compiled_with_ = compile_options();
  evaluation_ = compile(model_.evaluation, options, printer("evaluation"));

  for (const Slot& slot : slots()) options.trained.insert(slot.name);
  if (settings_.sync_batch_norm && rank_.peers.size() > 1)
    options.sync_batch_norm = [rank = rank_](const at::Tensor& sums) { rank.all_reduce(sums); };
  options.recomputed = recomputed_;
  training_ = compile(model_.training, options, printer("training"));
  if (settings_.compile && !model_.needs_default_strides)
    generated_ = with_generated_code(*settings_.compile, options, printer("compiled"));
  options.recomputed.clear();
  if (model_.counting) counting_ = compile(*model_.counting, options, printer("counting"));
}

std::unique_ptr<Executable> Replica::with_generated_code(const inductor::Settings& settings,
                                                         CompileOptions options,
                                                         const PassObserver& printer) const {
  options.code_cache =
      std::make_shared<inductor::Cache>(settings, rank_.device.where(), settings_.deterministic);
  options.blocks = repeated_blocks(model_);
  if (options.sync_batch_norm) {
    // Each rank fills its cache at a time of its own.
    options.sync_batch_norm = [sum = options.sync_batch_norm,
                               cache = options.code_cache](const at::Tensor& sums) {
      if (!cache->is_filling()) sum(sums);
    };
  }
  return compile(model_.training, options, printer);
}

void Replica::bind_tensors() {
  evaluated_ = views_for(model_.evaluation.tensors, evaluated_flats());
  if (model_.counting) counted_ = views_for(model_.counting->tensors, flats());
  threads_.clear();
  for (const Flats& own : slice_flats().empty() ? std::vector{flats()} : slice_flats())
    threads_.push_back({trainable_for(model_.training.tensors, own)});
}

void Replica::release_frozen() {
  reset_frozen();
  bind_tensors();
}

void Replica::load_frozen(const std::vector<Arrays>& values) {
  ParameterStore::load_frozen(rank_, values);
  const CompileOptions options = compile_options();
  if (options.shared != compiled_with_.shared || options.half != compiled_with_.half) compile_graphs();
  bind_tensors();
}

std::vector<Tensors> Replica::run(Executable& executable, const Tensors& parameters, const Tensors& inputs,
                                  Feed feed) const {
  return executable.run(parameters, inputs, feed, [this](const Node& node, const Stack& results) {
    rank_.activity.heartbeat().beat();
    rank_.activity.heartbeat().check_interrupt();
    if (observer_) observer_(node, results);
  });
}

std::vector<Tensors> Replica::train(int chunk, const Tensors& inputs, Feed feed) const {
  return run(training(), thread().trained[chunk], inputs, feed);
}

std::vector<Tensors> Replica::evaluate(int chunk, const Tensors& inputs, Feed feed) const {
  if (draws_in_evaluation_) rank_.device.seed(thread().evaluation_seed);
  return run(*evaluation_, evaluated_[chunk], inputs, feed);
}

std::vector<Tensors> Replica::count(int chunk, const Tensors& inputs) const {
  return run(*counting_, counted_[chunk], inputs, Feed::kShared);
}

std::vector<Tensors> Replica::forward_frozen(int chunk, const Tensors& inputs, Feed feed) {
  std::vector<Tensors>& detached = thread().detached;
  if (detached.empty()) {
    Flats scratch = flats();
    for (const Kind kind : kChangedByForward)
      scratch[kind] = scratch[kind].clone();  // written, and never read
    detached = views_for(model_.training.tensors, scratch);
  }
  return run(training(), detached[chunk], inputs, feed);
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
