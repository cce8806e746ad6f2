#include "worker/graph/builder.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <utility>

namespace lockstep {
namespace {

Init default_init(std::int64_t fan_in) {
  return {Init::Kind::kUniform, 1 / std::sqrt(static_cast<double>(fan_in))};
}

Shape square(std::int64_t side) { return {side, side}; }

}  // namespace

Init he_fan_out(std::int64_t out, std::int64_t kernel) {
  return {Init::Kind::kNormal, std::sqrt(2.0 / static_cast<double>(out * kernel * kernel))};
}

Builder::Builder(Model& model, bool training)
    : model_(&model), graph_(training ? &model.training : &model.evaluation), training_(training) {}

Builder Builder::operator[](const std::string& name) const {
  Builder child = *this;
  child.path_ = qualified(name);
  return child;
}

Builder Builder::in_full_precision() const {
  Builder copy = *this;
  copy.without_autocast_ = true;
  return copy;
}

std::string Builder::qualified(const std::string& name) const {
  return path_.empty() ? name : path_ + "." + name;
}

Value Builder::input() { return graph_->inputs.emplace_back(graph_->value_count++); }

Value Builder::tensor(TensorSpec spec) {
  spec.name = qualified(spec.name);
  const auto known = std::ranges::find(model_->tensors, spec.name, &TensorSpec::name);
  if (known == model_->tensors.end()) {
    model_->tensors.push_back(spec);
  } else if (known->shape != spec.shape) {
    throw std::logic_error(spec.name + " is used with two shapes");
  }
  const auto [entry, added] = graph_->tensors.try_emplace(spec.name, graph_->value_count);
  if (added) ++graph_->value_count;
  return entry->second;
}

Value Builder::parameter(const std::string& name, Shape shape, Init init) {
  return tensor({name, std::move(shape), TensorSpec::Role::kParameter, init});
}

Value Builder::buffer(const std::string& name, Shape shape, double value) {
  return tensor({name, std::move(shape), TensorSpec::Role::kBuffer, {.scale = value}});
}

Value Builder::constant(const std::string& name, Array values) {
  const Shape shape = values.shape;
  return tensor({name, shape, TensorSpec::Role::kFrozen, {}, std::move(values), {}, /*in_state_dict=*/false});
}

Value Builder::op(std::string name, std::vector<Argument> arguments) {
  return op(std::move(name), std::move(arguments), 1)[0];
}

std::vector<Value> Builder::op(std::string name, std::vector<Argument> arguments, std::size_t results) {
  std::vector<Value> outputs(results);
  for (Value& output : outputs) output = graph_->new_value();
  graph_->nodes.push_back({std::move(name), std::move(arguments), outputs, path_, false, without_autocast_});
  return outputs;
}

Value Builder::conv2d(Value x, const Conv& conv) {
  const std::int64_t in = conv.in / conv.groups;
  const Init init = default_init(in * conv.kernel * conv.kernel);
  const Value weight =
      parameter("weight", {conv.out, in, conv.kernel, conv.kernel}, conv.init.value_or(init));
  const Argument bias = conv.bias ? parameter("bias", {conv.out}, conv.bias_init.value_or(init)) : Argument();
  return op("aten::conv2d",
            {x, weight, bias, square(conv.stride), square(conv.padding), square(1), conv.groups});
}

Value Builder::linear(Value x, std::int64_t in, std::int64_t out) {
  return op("aten::linear", {x, parameter("weight", {out, in}, default_init(in)),
                             parameter("bias", {out}, default_init(in))});
}

Value Builder::batch_norm(Value x, std::int64_t channels, BatchNorm norm) {
  const Value weight = parameter("weight", {channels}, norm.weight);
  const Value bias = parameter("bias", {channels}, {.scale = 0});
  const Value mean = buffer("running_mean", {channels}, 0);
  const Value variance = buffer("running_var", {channels}, 1);
  const Value batches = tensor({"num_batches_tracked", {}, TensorSpec::Role::kCounter, {}});
  if (training_) op("aten::add_.Scalar", {batches, 1});
  return op("aten::batch_norm",
            {x, weight, bias, mean, variance, training_, norm.momentum, norm.eps, /*cudnn_enabled=*/true});
}

Value Builder::layer_norm(Value x, std::int64_t features) {
  return op("aten::layer_norm", {x, Shape{features}, parameter("weight", {features}, {.scale = 1}),
                                 parameter("bias", {features}, {})});
}

Value Builder::embedding(Value ids, std::int64_t count, std::int64_t features, Init init) {
  return op("aten::embedding", {parameter("weight", {count, features}, init), ids});
}

Value Builder::max_pool2d(Value x, std::int64_t kernel, std::int64_t stride, std::int64_t padding) {
  return op("aten::max_pool2d", {x, square(kernel), square(stride), square(padding)});
}

Value Builder::global_average_pool2d(Value x) {
  return flatten(op("aten::adaptive_avg_pool2d", {x, square(1)}));
}

Value Builder::dropout(Value x, double probability) {
  return training_ && probability > 0 ? op("aten::dropout", {x, probability, true}) : x;
}

Value Builder::flatten(Value x) { return op("aten::flatten.using_ints", {x, 1}); }
Value Builder::relu_(Value x) { return op("aten::relu_", {x}); }
Value Builder::add_(Value x, Value y) { return op("aten::add_.Tensor", {x, y}); }

Model build_model(const std::function<Value(Builder&, Value)>& forward) {
  return build_network([&](Builder& net) { return std::vector{forward(net, net.input())}; });
}

Model build_network(const std::function<std::vector<Value>(Builder&)>& forward) {
  Model model;
  for (const bool training : {true, false}) {
    Builder builder(model, training);
    (training ? model.training : model.evaluation).outputs = forward(builder);
  }
  return model;
}

}  // namespace lockstep
