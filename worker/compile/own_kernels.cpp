#include "worker/compile/own_kernels.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/max_pool2d.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <algorithm>

#include "worker/kernels/convolution.h"
#include "worker/kernels/skinny_linear.h"

namespace lockstep {
namespace {

constexpr const char* kOwnConvolution = "lockstep::conv2d";
constexpr const char* kOwnLinear = "lockstep::linear";

// Positions in the convolution's schema.
constexpr std::size_t kGroups = 6;
constexpr std::size_t kPool = 7;
constexpr std::size_t kRelu = 8;
// Below this, what follows a convolution is faster with the channels first.
constexpr std::int64_t kLeastChannelsLast = 32;

// Whether argument `position` is `value` along both axes. `absent` answers for one that was left out.
bool is_square(const Node& node, std::size_t position, std::int64_t value, bool absent) {
  if (position >= node.arguments.size() || std::holds_alternative<Deferred>(node.arguments[position]))
    return absent;
  const auto* sides = std::get_if<Shape>(&node.arguments[position]);
  return sides != nullptr &&
         (sides->empty() ? absent : std::ranges::count(*sides, value) == std::ssize(*sides));
}

bool is_plain_pool(const Node& node) {
  const bool* rounds_up = node.arguments.size() > 5 ? std::get_if<bool>(&node.arguments[5]) : nullptr;
  return node.op == "aten::max_pool2d" && is_square(node, 1, 2, false) && is_square(node, 2, 2, true) &&
         is_square(node, 3, 0, true) && is_square(node, 4, 1, true) && (rounds_up == nullptr || !*rounds_up);
}

Convolution::Pair pair_of(const c10::IValue& list) {
  const auto values = list.toIntVector();
  return {values.at(0), values.back()};
}

at::Tensor tensor_or_none(const c10::IValue& value) {
  return value.isNone() ? at::Tensor() : value.toTensor();
}

// Anything else goes to LibTorch, which also has the error messages.
bool is_plain_layer(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                    std::int64_t rank) {
  const at::ScalarType type = input.scalar_type();
  return (type == at::kFloat || type == at::kDouble) && weight.scalar_type() == type && input.dim() == rank &&
         weight.dim() == rank && input.size(1) == weight.size(1) && input.numel() > 0 && weight.numel() > 0 &&
         (!bias.defined() ||
          (bias.scalar_type() == type && bias.dim() == 1 && bias.size(0) == weight.size(0))) &&
         !at::autocast::is_autocast_enabled(at::kCPU);
}

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) {
  if (!is_plain_layer(input, weight, bias, 2) || !weight.is_contiguous() ||
      !suits_skinny_linear(input, weight))
    return at::linear(input, weight, bias);
  const at::Tensor output = skinny_linear(input, weight);
  return bias.defined() ? output.add_(bias) : output;
}

bool is_ordinary(const Convolution& c, Epilogue epilogue) {
  if (!is_plain_layer(c.input, c.weight, c.bias, 4)) return false;
  if (std::ranges::min(
          {c.stride[0], c.stride[1], c.dilation[0], c.dilation[1], c.padding[0] + 1, c.padding[1] + 1}) < 1)
    return false;
  return std::min(c.output_size(0), c.output_size(1)) >= (epilogue.pool ? 2 : 1);
}

at::Tensor convolve(const Convolution& c, std::int64_t groups, Epilogue epilogue) {
  const bool ordinary = groups == 1 && is_ordinary(c, epilogue);
  if (ordinary && suits_few_channels(c))
    return convolve_few_channels(c, epilogue,
                                 c.weight.size(0) < kLeastChannelsLast ? at::MemoryFormat::Contiguous
                                                                       : at::MemoryFormat::ChannelsLast);
  at::Tensor result = ordinary && suits_winograd(c)
                          ? convolve_winograd(c)
                          : at::conv2d(c.input, c.weight, c.bias, c.stride, c.padding, c.dilation, groups);
  // The two commute, and this way round ReLU has a quarter of the work.
  if (epilogue.pool) result = at::max_pool2d(result, {2, 2});
  return epilogue.relu ? result.relu_() : result;
}

}  // namespace

Graph with_own_kernels(Graph graph) {
  std::vector<int> readers(graph.value_count);
  for (const Value output : graph.outputs) ++readers[output.index];
  for (const Node& node : graph.nodes) {
    for (const Value input : node.inputs()) ++readers[input.index];
  }

  std::vector<Node> nodes;
  for (Node& node : graph.nodes) {
    Node* last = nodes.empty() ? nullptr : &nodes.back();
    const std::vector<Value> inputs = node.inputs();
    const bool follows = last != nullptr && last->op == kOwnConvolution && inputs.size() == 1 &&
                         node.outputs.size() == 1 && inputs[0].index == last->outputs[0].index &&
                         readers[inputs[0].index] == 1 && node.without_gradient == last->without_gradient;
    const bool relu = node.op == "aten::relu" || node.op == "aten::relu_";
    const std::size_t part = relu ? kRelu : kPool;
    if (follows && (relu || is_plain_pool(node)) && !std::get<bool>(last->arguments[part])) {
      last->arguments[part] = true;
      last->outputs = node.outputs;
      continue;
    }
    if (node.op == "aten::conv2d" && node.outputs.size() == 1) {
      node.op = kOwnConvolution;
      node.arguments.resize(kPool, Deferred::kSchemaDefault);
      node.arguments.resize(kRelu + 1, false);
    }
    if (node.op == "aten::linear") node.op = kOwnLinear;
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
  return graph;
}

BoundOperators own_kernels() {
  static const c10::FunctionSchema kSchema = torch::jit::parseSchema(
      "lockstep::conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
      "int[2] dilation=1, int groups=1, "
      "bool pool=False, bool relu=False) -> Tensor");
  const auto call = [](Stack& stack) {
    const Convolution convolution{stack[0].toTensor(), stack[1].toTensor(), tensor_or_none(stack[2]),
                                  pair_of(stack[3]),   pair_of(stack[4]),   pair_of(stack[5])};
    stack = {convolve(convolution, stack[kGroups].toInt(), {stack[kPool].toBool(), stack[kRelu].toBool()})};
  };
  Operator own_linear = operator_of({"aten::linear"});
  own_linear.call = [](Stack& stack) {
    stack = {linear(stack[0].toTensor(), stack[1].toTensor(), tensor_or_none(stack[2]))};
  };
  return {{kOwnConvolution, {call, &kSchema}}, {kOwnLinear, own_linear}};
}

}  // namespace lockstep
