#include "worker/compile/inductor/warm_up.h"

#include <ATen/Context.h>

#include <algorithm>

#include "worker/compile/inductor/cache.h"
#include "worker/compile/inductor/cut.h"
#include "worker/graph/aliases.h"

namespace lockstep::inductor {
namespace {

class WarmedUp : public Executable {
 public:
  WarmedUp(std::unique_ptr<Executable> inner, const Graph& graph, const CompileOptions& options)
      : inner_(std::move(inner)),
        cache_(options.code_cache),
        generator_(at::globalContext().defaultGenerator(options.weights.device())),
        shapes_vary_(takes_varying_shapes(graph)) {
    const Aliases aliases(graph);
    for (const auto& [name, value] : graph.tensors) is_written_.push_back(aliases.is_written(value));
  }

  std::vector<Tensors> run(const Tensors& parameters, const Tensors& inputs, Feed feed,
                           const NodeObserver& observer) override {
    if (seen_.insert(kind_of(parameters, inputs)).second)
      cache_->fill([&] { warm_up(parameters, inputs, feed, observer); });
    return inner_->run(parameters, inputs, feed, observer);
  }

 private:
  // Returns a key that is equal for calls that need the same generated code.
  Shape kind_of(const Tensors& parameters, const Tensors& inputs) const {
    Shape kind{std::ranges::count_if(parameters, &at::Tensor::requires_grad)};
    for (const at::Tensor& input : inputs) {
      for (const std::int64_t size : input.sizes())
        kind.push_back(shapes_vary_ ? std::min<std::int64_t>(size, 2) : size);
    }
    return kind;
  }

  void warm_up(Tensors parameters, Tensors inputs, Feed feed, const NodeObserver& observer) {
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      if (is_written_[i]) parameters[i] = parameters[i].clone();
    }
    for (at::Tensor& input : inputs) input = input.clone();
    const at::Tensor random_state = generator_.get_state();
    const SavedTensorsHooks keep_nothing([](const at::Tensor&) { return SavedTensorsHooks::Unpack(); });
    inner_->run(parameters, inputs, feed, observer);
    generator_.set_state(random_state);
  }

  std::unique_ptr<Executable> inner_;
  std::shared_ptr<Cache> cache_;
  at::Generator generator_;
  bool shapes_vary_;
  std::vector<bool> is_written_;  // indexed by parameter
  std::set<Shape> seen_;
};

}  // namespace

std::unique_ptr<Executable> with_warm_up(std::unique_ptr<Executable> inner, const Graph& graph,
                                         const CompileOptions& options) {
  return std::make_unique<WarmedUp>(std::move(inner), graph, options);
}

}  // namespace lockstep::inductor
