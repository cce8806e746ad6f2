#include <cmath>
#include <span>

#include "proto/config.pb.h"
#include "worker/graph/builder.h"
#include "worker/models/models.h"

namespace lockstep {
namespace {

constexpr const char* kRelu = "aten::relu_";
constexpr const char* kRelu6 = "aten::relu6_";
constexpr const char* kHardswish = "aten::hardswish_";
constexpr Init kZero{};
constexpr Init kLinearInit{Init::Kind::kNormal, 0.01};
constexpr BatchNorm kV3Norm{.momentum = 0.01, .eps = 1e-3};

struct Layer {
  std::int64_t out;
  std::int64_t kernel = 1;
  std::int64_t stride = 1;
  bool depthwise = false;
  const char* activation = nullptr;
};

// A Bneck describes an inverted residual block.
struct Bneck {
  std::int64_t kernel;
  std::int64_t expanded;
  std::int64_t out;
  std::int64_t stride;
  const char* activation = kRelu6;
  bool excites = false;
};

constexpr std::array<Bneck, 11> kV3Small{{{3, 16, 16, 2, kRelu, true},
                                          {3, 72, 24, 2, kRelu},
                                          {3, 88, 24, 1, kRelu},
                                          {5, 96, 40, 2, kHardswish, true},
                                          {5, 240, 40, 1, kHardswish, true},
                                          {5, 240, 40, 1, kHardswish, true},
                                          {5, 120, 48, 1, kHardswish, true},
                                          {5, 144, 48, 1, kHardswish, true},
                                          {5, 288, 96, 2, kHardswish, true},
                                          {5, 576, 96, 1, kHardswish, true},
                                          {5, 576, 96, 1, kHardswish, true}}};

constexpr std::array<Bneck, 15> kV3Large{{{3, 16, 16, 1, kRelu},
                                          {3, 64, 24, 2, kRelu},
                                          {3, 72, 24, 1, kRelu},
                                          {5, 72, 40, 2, kRelu, true},
                                          {5, 120, 40, 1, kRelu, true},
                                          {5, 120, 40, 1, kRelu, true},
                                          {3, 240, 80, 2, kHardswish},
                                          {3, 200, 80, 1, kHardswish},
                                          {3, 184, 80, 1, kHardswish},
                                          {3, 184, 80, 1, kHardswish},
                                          {3, 480, 112, 1, kHardswish, true},
                                          {3, 672, 112, 1, kHardswish, true},
                                          {5, 672, 160, 2, kHardswish, true},
                                          {5, 960, 160, 1, kHardswish, true},
                                          {5, 960, 160, 1, kHardswish, true}}};

struct Stage {
  std::int64_t expansion, out, blocks, stride;
};
constexpr std::array<Stage, 7> kV2{{{1, 16, 1, 1},
                                    {6, 24, 2, 2},
                                    {6, 32, 3, 2},
                                    {6, 64, 4, 2},
                                    {6, 96, 3, 1},
                                    {6, 160, 3, 2},
                                    {6, 320, 1, 1}}};

// A Sequence hands out the children of an nn.Sequential in turn.
class Sequence {
 public:
  explicit Sequence(Builder net) : net_(std::move(net)) {}
  Builder next() { return net_[std::to_string(count_++)]; }

 private:
  Builder net_;
  int count_ = 0;
};

// Adds a convolution and its BatchNorm as the next two children of `into`.
Features conv_norm(Sequence& into, Features x, const Layer& layer, BatchNorm norm) {
  Value y = into.next().conv2d(x.value, {.in = x.channels,
                                         .out = layer.out,
                                         .kernel = layer.kernel,
                                         .stride = layer.stride,
                                         .padding = layer.kernel / 2,
                                         .groups = layer.depthwise ? x.channels : 1,
                                         .bias = false,
                                         .init = he_fan_out(layer.out, layer.kernel)});
  Builder after = into.next();
  y = after.batch_norm(y, layer.out, norm);
  return {layer.activation != nullptr ? after.op(layer.activation, {y}) : y, layer.out};
}

Features unit(Sequence& parent, Features x, const Layer& layer, BatchNorm norm = {}) {
  Sequence children(parent.next());
  return conv_norm(children, x, layer, norm);
}

Value squeeze_and_excite(Builder net, Features x) {
  std::int64_t narrow = std::max<std::int64_t>(8, ((x.channels / 4) + 4) / 8 * 8);
  if (10 * narrow < 9 * (x.channels / 4)) narrow += 8;
  const auto pointwise = [&](const char* name, Value input, std::int64_t in, std::int64_t out) {
    return net[name].conv2d(
        input, {.in = in, .out = out, .kernel = 1, .init = he_fan_out(out, 1), .bias_init = kZero});
  };
  const Value pooled = net.op("aten::adaptive_avg_pool2d", {x.value, Shape{1, 1}});
  const Value scale =
      pointwise("fc2", net.relu_(pointwise("fc1", pooled, x.channels, narrow)), narrow, x.channels);
  return net.op("aten::mul.Tensor", {net.op("aten::hardsigmoid", {scale}), x.value});
}

Features inverted_residual(Builder net, Features x, const Bneck& block, bool v3) {
  const BatchNorm norm = v3 ? kV3Norm : BatchNorm();
  Sequence layers(net[v3 ? "block" : "conv"]);
  Features y = x;
  if (block.expanded != x.channels)
    y = unit(layers, y, {.out = block.expanded, .activation = block.activation}, norm);
  y = unit(layers, y, {block.expanded, block.kernel, block.stride, true, block.activation}, norm);
  if (block.excites) y.value = squeeze_and_excite(layers.next(), y);
  y = v3 ? unit(layers, y, {block.out}, norm) : conv_norm(layers, y, {block.out}, norm);
  if (block.stride == 1 && x.channels == y.channels) y.value = net.add_(y.value, x.value);
  return y;
}

Value classifier(Builder net, Value x, std::int64_t in, std::int64_t out) {
  return net.op("aten::linear",
                {x, net.parameter("weight", {out, in}, kLinearInit), net.parameter("bias", {out}, kZero)});
}

}  // namespace

Model mobilenet_v2(const ModelRequest& request) {
  return build_model([&](Builder& net, Value image) {
    Sequence features(net["features"]);
    Features x = unit(features, {image, request.image_channels()}, {32, 3, 2, false, kRelu6});
    for (const Stage& stage : kV2) {
      for (int i = 0; i < stage.blocks; ++i)
        x = inverted_residual(features.next(), x,
                              {3, x.channels * stage.expansion, stage.out, i == 0 ? stage.stride : 1}, false);
    }
    x = unit(features, x, {.out = 1280, .activation = kRelu6});
    const Value pooled = net.dropout(net.global_average_pool2d(x.value), request.config.dropout());
    return classifier(net["classifier.1"], pooled, x.channels, request.outputs);
  });
}

Model mobilenet_v3(const ModelRequest& request, bool large) {
  const std::int64_t hidden = large ? 1280 : 1024;
  return build_model([&](Builder& net, Value image) {
    Sequence features(net["features"]);
    Features x = unit(features, {image, request.image_channels()}, {16, 3, 2, false, kHardswish}, kV3Norm);
    for (const Bneck& block : large ? std::span<const Bneck>(kV3Large) : kV3Small)
      x = inverted_residual(features.next(), x, block, true);
    x = unit(features, x, {.out = 6 * x.channels, .activation = kHardswish}, kV3Norm);
    const Value y =
        classifier(net["classifier.0"], net["avgpool"].global_average_pool2d(x.value), x.channels, hidden);
    return classifier(net["classifier.3"], net.dropout(net.op(kHardswish, {y}), request.config.dropout()),
                      hidden, request.outputs);
  });
}

}  // namespace lockstep
