#include "worker/compile/executable.h"

#include "worker/compile/inductor/warm_up.h"
#include "worker/compile/vmap/vmap.h"
#include "worker/graph/executor.h"

namespace lockstep {
namespace {

class OneMember : public Executable {
 public:
  explicit OneMember(Executor executor) : executor_(std::move(executor)) {}

  std::vector<Tensors> run(const Tensors& parameters, const Tensors& inputs, Feed feed,
                           const NodeObserver& observer) override {
    Tensors member_inputs = inputs;
    for (at::Tensor& input : member_inputs) input = feed == Feed::kShared ? input : input.squeeze(0);
    return {executor_.run(parameters, member_inputs,
                          [observer](const Node& node, const Operator& op, Stack& stack) {
                            op.call(stack);
                            observer(node, stack);
                          })};
  }

 private:
  Executor executor_;
};

class AllMembers : public Executable {
 public:
  AllMembers(Executor executor, const CompileOptions& options)
      : executor_(std::move(executor)),
        vmap_(executor_.graph(), options.vmap_members, options.shared, options.unfused) {}

  std::vector<Tensors> run(const Tensors& parameters, const Tensors& inputs, Feed feed,
                           const NodeObserver& observer) override {
    return vmap_.run(executor_, parameters, inputs,
                     feed == Feed::kShared ? Stacking::kShared : Stacking::kLeading, observer);
  }

 private:
  Executor executor_;
  Vmap vmap_;
};

class Packing : public Executable {
 public:
  Packing(std::unique_ptr<Executable> inner, SavedTensorsHooks::Pack pack)
      : inner_(std::move(inner)), pack_(std::move(pack)) {}

  std::vector<Tensors> run(const Tensors& parameters, const Tensors& inputs, Feed feed,
                           const NodeObserver& observer) override {
    const SavedTensorsHooks hooks(pack_);
    return inner_->run(parameters, inputs, feed, observer);
  }

 private:
  std::unique_ptr<Executable> inner_;
  SavedTensorsHooks::Pack pack_;
};

std::unique_ptr<Executable> for_members(Executor executor, const CompileOptions& options) {
  if (options.vmap_members > 1) return std::make_unique<AllMembers>(std::move(executor), options);
  return std::make_unique<OneMember>(std::move(executor));
}

}  // namespace

std::unique_ptr<Executable> compile(const Graph& graph, const CompileOptions& options,
                                    const PassObserver& observer) {
  BoundGraph bound = run_passes(graph, options, observer);
  Executor executor(std::make_shared<const Graph>(std::move(bound.graph)), bound.operators, options.weights,
                    std::move(bound.recomputed));
  std::unique_ptr<Executable> executable = for_members(std::move(executor), options);
  if (options.code_cache) executable = inductor::with_warm_up(std::move(executable), graph, options);
  return bound.pack ? std::make_unique<Packing>(std::move(executable), bound.pack) : std::move(executable);
}

}  // namespace lockstep
