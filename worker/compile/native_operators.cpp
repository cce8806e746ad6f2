#include "worker/compile/native_operators.h"

#include <ATen/WrapDimUtilsMulti.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/List.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/max_pool2d.h>
#include <torch/csrc/jit/frontend/function_schema_parser.h>

#include <algorithm>

#include "worker/kernels/convolution.h"
#include "worker/kernels/linear.h"
#include "worker/kernels/moments.h"
#include "worker/kernels/products.h"
#include "worker/kernels/skinny_linear.h"

// Every unusual call falls back to LibTorch, which also provides the error messages.
namespace lockstep {
namespace {

// With fewer channels than this, the operators after a convolution are faster with channels first.
constexpr std::int64_t kLeastChannelsLast = 32;

bool without_autocast() { return !at::autocast::is_autocast_enabled(at::kCPU); }

Convolution::Pair pair_of(const c10::IValue& list) {
  const auto values = list.toIntVector();
  return {values.at(0), values.back()};
}

at::Tensor tensor_or_none(const c10::IValue& value) {
  return value.isNone() ? at::Tensor() : value.toTensor();
}

bool takes_linear(const at::Tensor& input, const LinearLayer& layer) {
  return without_autocast() && suits_linear(input, layer);
}

bool is_skinny(const at::Tensor& input, const LinearLayer& layer) {
  return input.dim() == 2 && layer.weight.is_contiguous() && suits_skinny_linear(input, layer.weight);
}

at::Tensor linear(const at::Tensor& input, const LinearLayer& layer) {
  if (!takes_linear(input, layer)) return at::linear(input, layer.weight, layer.bias);
  if (!is_skinny(input, layer)) return linears(input, {layer})[0];
  const at::Tensor output = skinny_linear(input, layer.weight);
  return layer.bias.defined() ? output.add_(layer.bias) : output;
}

void call_linears(Stack& stack) {
  const at::Tensor input = stack[0].toTensor();
  std::vector<LinearLayer> layers;
  for (const at::Tensor& weight : stack[1].toTensorVector())
    layers.push_back({weight, tensor_or_none(stack[2].toListRef()[layers.size()])});
  // A shared autograd node would make a frozen layer's output require a gradient if another layer's does.
  const auto goes_together = [&](const LinearLayer& layer) {
    return takes_linear(input, layer) && !is_skinny(input, layer) &&
           (input.requires_grad() || layer.weight.requires_grad());
  };
  Tensors outputs = std::ranges::all_of(layers, goes_together) ? linears(input, layers) : Tensors();
  while (outputs.size() < layers.size()) outputs.push_back(linear(input, layers[outputs.size()]));
  stack = {outputs};
}

// `inputs` and `outputs` are the channels that the weight is for.
bool is_ordinary(const Convolution& c, std::int64_t inputs, std::int64_t outputs) {
  return c.input.size(1) == inputs && (!c.bias.defined() || c.bias.sizes() == at::IntArrayRef(outputs)) &&
         c.input.numel() / c.input.size(0) < std::numeric_limits<std::int32_t>::max() &&
         std::ranges::min({c.stride[0], c.stride[1], c.dilation[0], c.dilation[1], c.padding[0] + 1,
                           c.padding[1] + 1}) >= 1;
}

bool takes_convolution(const Convolution& c) {
  return without_autocast() && suits_native_kernels({c.input, c.weight, c.bias}) && c.input.dim() == 4 &&
         c.weight.dim() == 4;
}

at::Tensor convolve(const Convolution& c, std::int64_t groups, Epilogue epilogue) {
  const bool ordinary = takes_convolution(c) && is_ordinary(c, c.weight.size(1) * groups, c.weight.size(0)) &&
                        std::min(c.output_size(0), c.output_size(1)) >= (epilogue.pool ? 2 : 1);
  if (ordinary && groups == 1 && suits_few_channels(c))
    return convolve_few_channels(c, epilogue,
                                 c.weight.size(0) < kLeastChannelsLast ? at::MemoryFormat::Contiguous
                                                                       : at::MemoryFormat::ChannelsLast);
  at::Tensor result;
  if (ordinary && groups == 1 && suits_winograd(c)) {
    result = convolve_winograd(c);
  } else if (ordinary && groups == 1 && suits_patches(c)) {
    result = convolve_patches(c);
  } else if (ordinary && c.weight.size(1) == 1 && c.weight.size(0) == groups && suits_depthwise(c)) {
    result = convolve_depthwise(c);
  } else {
    result = at::conv2d(c.input, c.weight, c.bias, c.stride, c.padding, c.dilation, groups);
  }
  // Pooling and ReLU commute, and pooling first leaves ReLU a quarter of the work.
  if (epilogue.pool) result = at::max_pool2d(result, {2, 2});
  return epilogue.relu ? result.relu_() : result;
}

void call_convolution(Stack& stack) {
  const Convolution convolution{stack[0].toTensor(), stack[1].toTensor(), tensor_or_none(stack[2]),
                                pair_of(stack[3]),   pair_of(stack[4]),   pair_of(stack[5])};
  stack = {convolve(convolution, stack[6].toInt(),
                    {stack[kPoolArgument].toBool(), stack[kReluArgument].toBool()})};
}

// Each of the stand-ins below returns an undefined tensor for a call that it leaves to LibTorch.

// Handles a conv2d whose padding is "same" or "valid".
at::Tensor padded_by_name(const Stack& stack) {
  Convolution c{stack[0].toTensor(), stack[1].toTensor(), tensor_or_none(stack[2]), pair_of(stack[3]), {0, 0},
                pair_of(stack[5])};
  if (!takes_convolution(c)) return {};
  for (int axis = 0; axis < 2 && stack[4].toStringRef() != "valid"; ++axis) {
    const std::int64_t both_sides = c.dilation[axis] * (c.weight.size(2 + axis) - 1);
    if (both_sides % 2 != 0 || c.stride[axis] != 1) return {};
    c.padding[axis] = both_sides / 2;
  }
  return convolve(c, stack[6].toInt(), {});
}

at::Tensor transposed_convolution(const Stack& stack) {
  const Convolution c{stack[0].toTensor(), stack[1].toTensor(), tensor_or_none(stack[2]),
                      pair_of(stack[3]),   pair_of(stack[4]),   pair_of(stack[7])};
  if (!takes_convolution(c) || stack[6].toInt() != 1 || !is_ordinary(c, c.weight.size(0), c.weight.size(1)))
    return {};
  Convolution::Pair size = pair_of(stack[5]);
  for (int axis = 0; axis < 2; ++axis) {
    if (size[axis] < 0 || size[axis] >= c.stride[axis]) return {};
    size[axis] += ((c.input.size(2 + axis) - 1) * c.stride[axis]) - (2 * c.padding[axis]) +
                  (c.dilation[axis] * (c.weight.size(2 + axis) - 1)) + 1;
  }
  return std::min(size[0], size[1]) > 0 ? convolve_transposed(c, size) : at::Tensor();
}

at::Tensor times_matrix(const at::Tensor& input, const at::Tensor& matrix, const at::Tensor& bias = {}) {
  if (matrix.dim() != 2) return {};
  const LinearLayer layer{matrix.t(), bias};
  return takes_linear(input, layer) ? linear(input, layer) : at::Tensor();
}

at::Tensor matrix_product(const Stack& stack) {
  return times_matrix(stack[0].toTensor(), stack[1].toTensor());
}

// Handles addmm, which GPT-2's linear layers use.
at::Tensor product_with_bias(const Stack& stack) {
  if (!stack[3].toScalar().equal(1) || !stack[4].toScalar().equal(1)) return {};
  return times_matrix(stack[1].toTensor(), stack[2].toTensor(), stack[0].toTensor());
}

// Averages over height and width, as a squeeze-and-excitation block and a classifier's head do.
at::Tensor mean_of_pixels(const at::Tensor& images) {
  if (images.dim() != 4 || !suits_native_kernels({images})) return {};
  return broadcast_mean(images, {images.size(0), images.size(1), 1, 1});
}

at::Tensor mean(const Stack& stack) {
  const at::Tensor& input = stack[0].toTensor();
  if (input.dim() != 4 || stack[1].isNone() || !stack[3].isNone() ||
      at::dim_list_to_bitset(stack[1].toIntVector(), 4) != 0b1100)
    return {};
  const at::Tensor result = mean_of_pixels(input);
  return result.defined() && !stack[2].toBool() ? result.flatten(1) : result;
}

at::Tensor average_pool(const Stack& stack) {
  return pair_of(stack[1]) == Convolution::Pair{1, 1} ? mean_of_pixels(stack[0].toTensor()) : at::Tensor();
}

}  // namespace

BoundOperators native_kernels() {
  static const c10::FunctionSchema kConvolutionSchema = torch::jit::parseSchema(
      "lockstep::conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, "
      "int[2] dilation=1, int groups=1, bool pool=False, bool relu=False) -> Tensor");
  static const c10::FunctionSchema kLinearsSchema = torch::jit::parseSchema(
      "lockstep::linear(Tensor input, Tensor[] weights, Tensor?[] biases) -> Tensor[]");
  BoundOperators operators{{kNativeConvolution, {call_convolution, &kConvolutionSchema}},
                           {kNativeLinears, {call_linears, &kLinearsSchema}}};
  const auto stand_in = [&](const std::string& name, at::Tensor (*attempt)(const Stack&)) {
    Operator& op = operators[name] = operator_of({name});
    op.call = [attempt, libtorch = op.call](Stack& stack) {
      const at::Tensor result = attempt(stack);
      if (!result.defined()) return libtorch(stack);
      stack = {result};
    };
  };
  stand_in("aten::conv2d.padding", padded_by_name);
  stand_in("aten::conv_transpose2d.input", transposed_convolution);
  stand_in("aten::matmul", matrix_product);
  stand_in("aten::addmm", product_with_bias);
  stand_in("aten::mean.dim", mean);
  stand_in("aten::adaptive_avg_pool2d", average_pool);
  return operators;
}

}  // namespace lockstep
