#include "worker/step/graph_learner.h"

#include <algorithm>
#include <ranges>

#include "base/log.h"
#include "base/names.h"
#include "base/text.h"
#include "worker/compile/inductor/cache.h"
#include "worker/compile/segments.h"
#include "worker/graph/structure.h"

namespace lockstep {
namespace {

LearnerSetup fitted_to(const Model& model, LearnerSetup setup) {
  if (!model.needs_default_strides) return setup;
  if (setup.store.vmapped)
    log::info("the model depends on its tensors' strides, so its members can't be fused");
  setup.store.vmapped = setup.store.channels_last = false;
  return setup;
}

std::vector<std::string> tensors_read_by(const Graph& graph) {
  std::vector<std::string> names;
  std::ranges::copy(graph.tensors | std::views::keys, std::back_inserter(names));
  return names;
}

void add_node(ForwardProfile& profile, const Node& node, const Stack& results) {
  if (results.empty() || !(results[0].isTensor() || results[0].isTensorList())) return;
  const bool is_batch_norm = node.op == "aten::batch_norm" || node.op.starts_with("lockstep::batch_norm");
  for (const at::Tensor& output :
       results[0].isTensor() ? Tensors{results[0].toTensor()} : results[0].toTensorVector()) {
    if (!output.is_view()) profile.activation_bytes += output.numel() * output.element_size();
    const bool single_value = is_batch_norm && output.numel() == output.size(1);
    if (single_value && !profile.single_value_batch_norm) profile.single_value_batch_norm = node.module;
  }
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

GraphLearner::GraphLearner(const Model& model, const GraphLearnerSetup& setup, const std::string& prefix)
    : Learner(spec_of(model), fitted_to(model, setup), prefix),
      model_(model),
      settings_(setup.graph),
      rank_(setup.rank),
      step_peers_(&setup.rank.peers),
      recomputed_modules_(modules_to_recompute(model, settings_.recompute, prefix)),
      draws_in_evaluation_(draws_noise(model.evaluation)) {
  if (!recomputed_modules_.empty())
    log::info("backward recomputes {}: {}", count_of(std::ssize(recomputed_modules_), "module"),
              some_of({recomputed_modules_.begin(), recomputed_modules_.end()}, 4));
  if (settings_.compile && model.needs_default_strides)
    log::info("--compile leaves to the interpreter the whole model, which depends on its tensors' strides");
  compile_graphs();
  bind_tensors();
}

CompileOptions GraphLearner::compile_options() const {
  CompileOptions options{.weights = store.weights().options(),
                         .native_kernels = settings_.native_kernels && store.channels_last(),
                         .joins_operators = settings_.native_kernels,
                         .mixed_precision = settings_.mixed_precision,
                         .deterministic = settings_.deterministic,
                         .vmap_members = store.members() / store.vmap_chunks(),
                         .shared = store.shared_names()};
  for (const auto& [name, tensor] : store.frozen()) {
    if (tensor.dtype() != store.weights().dtype()) options.half.insert(name);
  }
  std::vector<std::string> modules;
  std::ranges::transform(model_.training.nodes, std::back_inserter(modules), &Node::module);
  options.unfused = select_names(modules, settings_.unfused, "--unfused", "module", store.prefix());
  return options;
}

void GraphLearner::compile_graphs() {
  const auto printer = [&](const char* graph) {
    return settings_.print_graphs ? graph_printer(store.prefix() + graph) : PassObserver();
  };
  CompileOptions options = compiled_with_ = compile_options();
  evaluation_ = compile(model_.evaluation, options, printer("evaluation"));

  for (const Slot& slot : store.slots()) options.trained.insert(slot.name);
  if (settings_.sync_batch_norm && rank_.peers.size() > 1)
    options.sync_batch_norm = [this](const at::Tensor& sums) { rank_.among(*step_peers_).all_reduce(sums); };
  options.recomputed = recomputed_modules_;
  training_ = compile(model_.training, options, printer("training"));
  if (settings_.compile && !model_.needs_default_strides)
    generated_ = with_generated_code(*settings_.compile, options, printer("compiled"));
  options.recomputed.clear();
  if (model_.counting) counting_ = compile(*model_.counting, options, printer("counting"));
}

std::unique_ptr<Executable> GraphLearner::with_generated_code(const inductor::Settings& settings,
                                                              CompileOptions options,
                                                              const PassObserver& printer) const {
  options.code_cache =
      std::make_shared<inductor::Cache>(settings, rank_.device.where(), settings_.deterministic);
  options.blocks = repeated_blocks(model_);
  if (options.sync_batch_norm) {
    // The ranks fill their caches at different times, so a run that fills one must issue no collective.
    options.sync_batch_norm = [sum = options.sync_batch_norm,
                               cache = options.code_cache](const at::Tensor& sums) {
      if (!cache->is_filling()) sum(sums);
    };
  }
  return compile(model_.training, options, printer);
}

void GraphLearner::bind_tensors() {
  evaluated_ = store.views_for(tensors_read_by(model_.evaluation), evaluated_flats());
  if (model_.counting) counted_ = store.views_for(tensors_read_by(*model_.counting), store.flats());
  threads_.clear();
  for (const ParameterStore::Flats& local :
       store.slice_flats().empty() ? std::vector{store.flats()} : store.slice_flats())
    threads_.push_back({store.trainable_for(tensors_read_by(model_.training), local)});
}

// The graphs are compiled again if the weights have come in another form than was expected.
void GraphLearner::rebind_frozen(bool loaded) {
  const CompileOptions options = compile_options();
  if (loaded && (options.shared != compiled_with_.shared || options.half != compiled_with_.half))
    compile_graphs();
  bind_tensors();
}

void GraphLearner::begin_step(Communicator& peers, bool is_full) {
  step_peers_ = &peers;
  is_full_step_ = is_full;
}

std::vector<Tensors> GraphLearner::run(Executable& executable, const Tensors& parameters,
                                       const Tensors& inputs, Feed feed) const {
  return executable.run(parameters, inputs, feed, [this](const Node& node, const Stack& results) {
    rank_.activity.heartbeat().beat();
    rank_.activity.heartbeat().check_interrupt();
    if (profile_ != nullptr) add_node(*profile_, node, results);
  });
}

std::vector<Tensors> GraphLearner::train(int chunk, const Tensors& inputs, Feed feed) const {
  return run(training(), thread().trained[chunk], inputs, feed);
}

std::vector<Tensors> GraphLearner::evaluate(int chunk, const Tensors& inputs, Feed feed) const {
  if (draws_in_evaluation_) rank_.device.seed(thread().evaluation_seed);
  return run(*evaluation_, evaluated_[chunk], inputs, feed);
}

std::vector<Tensors> GraphLearner::count(int chunk, const Tensors& inputs) const {
  return run(*counting_, counted_[chunk], inputs, Feed::kShared);
}

std::vector<Tensors> GraphLearner::forward_frozen(int chunk, const Tensors& inputs, Feed feed) {
  std::vector<Tensors>& detached = thread().detached;
  if (detached.empty()) {
    ParameterStore::Flats scratch = store.flats();
    for (const auto kind : kChangedByForward)
      scratch[kind] = scratch[kind].clone();  // Forward writes these, and nothing reads them.
    detached = store.views_for(tensors_read_by(model_.training), scratch);
  }
  return run(training(), detached[chunk], inputs, feed);
}

}  // namespace lockstep
