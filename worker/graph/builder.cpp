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

Value Builder::op(std::string name, std::vector<Argument> arguments) {
  const Value output{graph_->value_count++};
  graph_->nodes.push_back({std::move(name), std::move(arguments), {output}, path_});
  return output;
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
  const Value weight = parameter("weight", {channels}, {.scale = 1});
  const Value bias = parameter("bias", {channels}, {.scale = 0});
  const Value mean = buffer("running_mean", {channels}, 0);
  const Value variance = buffer("running_var", {channels}, 1);
  const Value batches = tensor({"num_batches_tracked", {}, TensorSpec::Role::kCounter, {}});
  if (training_) op("aten::add_.Scalar", {batches, 1});
  return op("aten::batch_norm",
            {x, weight, bias, mean, variance, training_, norm.momentum, norm.eps, /*cudnn_enabled=*/true});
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
  Model model;
  for (const bool training : {true, false}) {
    Builder builder(model, training);
    const Value output = forward(builder, builder.input());
    (training ? model.training : model.evaluation).outputs = {output};
  }
  return model;
}

}  // namespace lockstep
