#pragma once

#include <functional>
#include <optional>
#include <string>

#include "worker/graph/graph.h"

namespace lockstep {

struct Conv {
  std::int64_t in;
  std::int64_t out;
  std::int64_t kernel;
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  std::int64_t groups = 1;
  bool bias = true;
  std::optional<Init> init;  // An empty `init` selects PyTorch's default.
  std::optional<Init> bias_init;
};

struct BatchNorm {
  double momentum = 0.1;
  double eps = 1e-5;
  Init weight{.scale = 1};
};

// Features pairs an [N, C, ...] value with its channel count C.
struct Features {
  Value value;
  std::int64_t channels;
};

// Returns torchvision's initialisation of a convolution's weight.
Init he_fan_out(std::int64_t out, std::int64_t kernel);

// A Builder writes a graph from code that reads like a forward function. Layers follow PyTorch's tensor names
// and initialisation. A layer called twice under one name shares its weights.
class Builder {
 public:
  Builder(Model& model, bool training);

  bool training() const { return training_; }
  // Returns a builder with `name` appended to the module path.
  Builder operator[](const std::string& name) const;

  // Returns a builder whose operators run without autocast.
  Builder in_full_precision() const;

  Value input();
  // Adds a constant that has the weights' type and is left out of checkpoints.
  Value constant(const std::string& name, Array values);
  Value parameter(const std::string& name, Shape shape, Init init);
  Value buffer(const std::string& name, Shape shape, double value);
  // Adds a node, and returns its first result or its first `results` results.
  Value op(std::string name, std::vector<Argument> arguments);
  std::vector<Value> op(std::string name, std::vector<Argument> arguments, std::size_t results);

  Value conv2d(Value x, const Conv& conv);
  Value linear(Value x, std::int64_t in, std::int64_t out);
  Value batch_norm(Value x, std::int64_t channels, BatchNorm norm = {});
  Value layer_norm(Value x, std::int64_t features);
  Value embedding(Value ids, std::int64_t count, std::int64_t features, Init init);
  Value max_pool2d(Value x, std::int64_t kernel, std::int64_t stride, std::int64_t padding = 0);
  Value global_average_pool2d(Value x);
  Value dropout(Value x, double probability);
  Value flatten(Value x);
  // relu_() and add_() overwrite `x`.
  Value relu_(Value x);
  Value add_(Value x, Value y);

 private:
  std::string qualified(const std::string& name) const;
  Value tensor(TensorSpec spec);

  Model* model_;
  Graph* graph_;
  bool training_;
  bool without_autocast_ = false;
  std::string path_;
};

// Runs `forward` once for training and once for evaluation.
Model build_model(const std::function<Value(Builder&, Value)>& forward);
// Works like build_model(), for any number of inputs and outputs.
Model build_network(const std::function<std::vector<Value>(Builder&)>& forward);

}  // namespace lockstep
