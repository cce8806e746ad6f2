#include "proto/config.pb.h"
#include "worker/graph/builder.h"
#include "worker/models/models.h"

namespace lockstep {
namespace {

constexpr std::int64_t kStemWidth = 64;
constexpr std::int64_t kBottleneckExpansion = 4;

Features conv_norm(Builder conv, Builder norm, Features x, std::int64_t out, std::int64_t kernel,
                   std::int64_t stride) {
  const Value y = conv.conv2d(x.value, {.in = x.channels,
                                        .out = out,
                                        .kernel = kernel,
                                        .stride = stride,
                                        .padding = kernel / 2,
                                        .bias = false,
                                        .init = he_fan_out(out, kernel)});
  return {norm.batch_norm(y, out), out};
}

Features relu_(Builder net, Features x) { return {net.relu_(x.value), x.channels}; }

Features block(Builder net, Features x, bool bottleneck, std::int64_t width, std::int64_t stride) {
  Features y = x;
  if (bottleneck) {
    y = relu_(net, conv_norm(net["conv1"], net["bn1"], y, width, 1, 1));
    y = relu_(net, conv_norm(net["conv2"], net["bn2"], y, width, 3, stride));
    y = conv_norm(net["conv3"], net["bn3"], y, width * kBottleneckExpansion, 1, 1);
  } else {
    y = relu_(net, conv_norm(net["conv1"], net["bn1"], y, width, 3, stride));
    y = conv_norm(net["conv2"], net["bn2"], y, width, 3, 1);
  }
  if (stride != 1 || x.channels != y.channels)
    x = conv_norm(net["downsample.0"], net["downsample.1"], x, y.channels, 1, stride);
  return relu_(net, {net.add_(y.value, x.value), y.channels});
}

}  // namespace

Model resnet(const ModelRequest& request, ResNetPlan plan) {
  const bool small_stem = request.config.stem() == "cifar";
  return build_model([&](Builder& net, Value image) {
    Features x{image, request.image_channels()};
    x = relu_(net,
              conv_norm(net["conv1"], net["bn1"], x, kStemWidth, small_stem ? 3 : 7, small_stem ? 1 : 2));
    if (!small_stem) x.value = net["maxpool"].max_pool2d(x.value, 3, 2, 1);
    for (std::size_t stage = 0; stage < plan.blocks.size(); ++stage) {
      const Builder layer = net["layer" + std::to_string(stage + 1)];
      for (int i = 0; i < plan.blocks[stage]; ++i) {
        x = block(layer[std::to_string(i)], x, plan.bottleneck, kStemWidth << stage,
                  stage > 0 && i == 0 ? 2 : 1);
      }
    }
    return net["fc"].linear(net["avgpool"].global_average_pool2d(x.value), x.channels, request.outputs);
  });
}

}  // namespace lockstep
