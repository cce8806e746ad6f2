// The trainer, with a data set, a model and a task of its own:
//
//   mpirun -np 2 waves --dataset waves --model gated --task huber --lr 0.1,0.03

#include <ATen/core/Reduction.h>
#include <ATen/ops/huber_loss.h>

#include <cmath>

#include "worker/graph/builder.h"
#include "worker/tasks/model_task.h"
#include "worker/trainer/trainer.h"

namespace {

using namespace lockstep;

constexpr int kPoints = 8;

// Points of a sine wave, and the next one as the target.
class Waves : public Dataset {
 public:
  explicit Waves(Split split) : first_(split == Split::kTrain ? 0 : 1000) {}

  std::int64_t size() const override { return 1000; }
  std::vector<Field> fields() const override {
    return {{Field::Type::kFloat64, {kPoints}}, {Field::Type::kFloat64, {1}}};
  }
  std::string fingerprint() const override { return "waves"; }

  void read(SampleKey key, std::span<std::byte* const> places) const override {
    const auto wave = [&](int at) { return std::sin(static_cast<double>(first_ + key.id) + (0.5 * at)); };
    for (int at = 0; at < kPoints; ++at) reinterpret_cast<double*>(places[0])[at] = wave(at);
    *reinterpret_cast<double*>(places[1]) = wave(kPoints);
  }

 private:
  std::int64_t first_;
};

// Any of LibTorch's operators goes into a graph by its name.
Model gated(const ModelRequest& request) {
  return build_model([&](Builder& net, Value x) {
    const Value gate = net.op("aten::sigmoid", {net["gate"].linear(x, request.input[0], 32)});
    const Value hidden = net.op("aten::mul.Tensor", {gate, net["value"].linear(x, request.input[0], 32)});
    return net["head"].linear(hidden, 32, request.outputs);
  });
}

class Huber : public ModelTask {
 public:
  explicit Huber(const Context& context) : ModelTask(context, TargetUse::kNumbers) {}

 private:
  at::Tensor loss(const at::Tensor& prediction, const at::Tensor& target, bool /*training*/) const override {
    return at::huber_loss(prediction, target, at::Reduction::Sum);
  }
};

}  // namespace

int main(int argc, char** argv) {
  Registry registry = built_ins();
  registry.datasets.push_back(
      {"waves", "sine waves", [](const TaskConfig&, Split split) { return std::make_unique<Waves>(split); }});
  registry.models.push_back({"gated", "one gated layer", gated});
  registry.tasks.push_back({"huber", "robust regression",
                            [](const Context& context) { return std::make_unique<Huber>(context); }});
  return run_trainer({argv + 1, argv + argc}, registry);
}
