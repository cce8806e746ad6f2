#include <bit>

#include "proto/config.pb.h"
#include "worker/graph/builder.h"
#include "worker/models/models.h"

namespace lockstep {
namespace {

constexpr std::int64_t kKernel = 4;  // The smallest feature map has this side too.
constexpr Init kWeights{Init::Kind::kNormal, 0.02};
constexpr BatchNorm kNorm{.weight = {Init::Kind::kNormal, 0.02, 1}};

// Layers are numbered as in an nn.Sequential that also holds the activations.
Builder layer(const Builder& net, int number) { return net["main"][std::to_string(number)]; }

Model generator(const TaskConfig& config, std::int64_t colours, int doublings) {
  return build_model([&](Builder& net, Value noise) {
    Features x{noise, config.latent_size()};
    for (int i = 0;; ++i) {
      const std::int64_t out = i == doublings ? colours : config.generator_width() << (doublings - 1 - i);
      const std::int64_t stride = i == 0 ? 1 : 2;
      Builder conv = layer(net, 3 * i);
      const Value y =
          conv.op("aten::conv_transpose2d.input",
                  {x.value, conv.parameter("weight", {x.channels, out, kKernel, kKernel}, kWeights),
                   /*bias=*/{}, Shape(2, stride), /*padding=*/Shape(2, stride - 1)});
      if (i == doublings) return net.op("aten::tanh", {y});
      x = {net.relu_(layer(net, (3 * i) + 1).batch_norm(y, out, kNorm)), out};
    }
  });
}

Model discriminator(const TaskConfig& config, std::int64_t colours, int halvings) {
  return build_model([&](Builder& net, Value image) {
    Features x{image, colours};
    int number = 0;
    const auto convolve = [&](std::int64_t out, std::int64_t stride) {
      return layer(net, number++)
          .conv2d(x.value, {.in = x.channels,
                            .out = out,
                            .kernel = kKernel,
                            .stride = stride,
                            .padding = stride - 1,
                            .bias = false,
                            .init = kWeights});
    };
    for (int i = 0; i < halvings; ++i) {
      const std::int64_t out = config.discriminator_width() << i;
      Value y = convolve(out, 2);
      if (i > 0) y = layer(net, number++).batch_norm(y, out, kNorm);
      x = {layer(net, number++).op("aten::leaky_relu", {y, 0.2}), out};
    }
    return net.flatten(convolve(1, 1));
  });
}

}  // namespace

Model dcgan(const ModelRequest& request) {
  const std::int64_t colours = request.image_channels();
  const auto side = static_cast<std::uint64_t>(request.input[1]);
  if (!std::has_single_bit(side) || side < 2 * kKernel || request.input[1] != request.input[2])
    throw bad_input("--model dcgan needs an --image_size that is a power of two, from 8");
  const int stages = std::countr_zero(side / kKernel);
  return (request.part == "generator" ? generator : discriminator)(request.config, colours, stages);
}

}  // namespace lockstep
