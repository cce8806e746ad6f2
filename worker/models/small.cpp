#include <algorithm>
#include <utility>

#include "base/error.h"
#include "proto/config.pb.h"
#include "worker/graph/builder.h"
#include "worker/models/models.h"

namespace lockstep {

Model mnist_network(const ModelRequest& request) {
  const std::int64_t channels = request.image_channels();
  const auto shrunk = [](std::int64_t side) { return (((side - 4) / 2) - 4) / 2; };
  const std::int64_t height = shrunk(request.input[1]);
  const std::int64_t width = shrunk(request.input[2]);
  if (height < 1 || width < 1) throw bad_input("--model mnist needs an --image_size of at least 16");

  return build_model([&](Builder& net, Value x) {
    x = net["conv1"].conv2d(x, {.in = channels, .out = 10, .kernel = 5});
    x = net["bn1"].batch_norm(net.relu_(net.max_pool2d(x, 2, 2)), 10);
    x = net["conv2"].conv2d(x, {.in = 10, .out = 20, .kernel = 5});
    x = net["bn2"].batch_norm(net.relu_(net.max_pool2d(x, 2, 2)), 20);
    x = net.relu_(net["fc1"].linear(net.flatten(x), 20 * height * width, 50));
    return net["fc2"].linear(x, 50, request.outputs);
  });
}

// Each stage pools right after its first convolution, so its other layers see a quarter of the pixels.
Model convnet(const ModelRequest& request) {
  const TaskConfig& config = request.config;
  const std::int64_t image_channels = request.image_channels();
  const int stages = std::min(config.hidden_sizes_size(), 32);
  const std::int64_t pixels = (request.input[1] >> stages) * (request.input[2] >> stages);
  if (pixels == 0)
    throw bad_input(
        "--model convnet halves the image for each of its --hidden_sizes, which leaves nothing of it");

  return build_model([&](Builder& net, Value x) {
    std::int64_t channels = image_channels;
    for (int stage = 0; stage < stages; ++stage) {
      const std::int64_t width = config.hidden_sizes(stage);
      for (int number = 0; number < config.num_layers(); ++number) {
        const Builder layer = net[fmt::format("stages.{}.{}", stage, number)];
        x = layer["conv"].conv2d(
            x,
            {.in = std::exchange(channels, width), .out = width, .kernel = 3, .padding = 1, .bias = false});
        if (number == 0) x = net.max_pool2d(x, 2, 2);
        x = net.relu_(layer["bn"].batch_norm(x, width));
      }
    }
    return net["fc"].linear(net.dropout(net.flatten(x), config.dropout()), channels * pixels,
                            request.outputs);
  });
}

Model mlp(const ModelRequest& request) {
  const TaskConfig& config = request.config;
  return build_model([&](Builder& net, Value x) {
    int layers = 0;
    const auto next_layer = [&] { return net[fmt::format("fc{}", ++layers)]; };
    std::int64_t width = count_elements(request.input);
    x = net.flatten(x);
    for (const std::int64_t hidden : config.hidden_sizes()) {
      x = net.dropout(net.relu_(next_layer().linear(x, width, hidden)), config.dropout());
      width = hidden;
    }
    return next_layer().linear(x, width, request.outputs);
  });
}

}  // namespace lockstep
