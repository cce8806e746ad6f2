#include "worker/registry.h"

#include <fmt/ranges.h>

#include "worker/device/cpu_device.h"
#include "worker/models/models.h"
#include "worker/tasks/supervised.h"

namespace lockstep {

std::int64_t ModelRequest::image_channels() const {
  if (input.size() != 3)
    throw bad_input("--model {} takes images, but a sample has the shape {}; try --model mlp", config.model(),
                    input);
  return input[0];
}

Registry built_ins() {
  const auto resnet_of = [](ResNetPlan plan) {
    return [plan](const ModelRequest& request) { return resnet(request, plan); };
  };
  return {
      .models =
          {
              {"mnist", "two 5x5 convolutions with BatchNorm, and two linear layers", mnist_network},
              {"mlp", "linear layers with ReLU; see --hidden_sizes and --dropout", mlp},
              {"resnet18", "torchvision's ResNet, with its tensor names; see --stem",
               resnet_of({false, {2, 2, 2, 2}})},
              {"resnet34", "the same, with 34 layers", resnet_of({false, {3, 4, 6, 3}})},
              {"resnet50", "the same, with 50 layers in bottleneck blocks", resnet_of({true, {3, 4, 6, 3}})},
              {"resnet101", "the same, with 101 layers", resnet_of({true, {3, 4, 23, 3}})},
              {"resnet152", "the same, with 152 layers", resnet_of({true, {3, 8, 36, 3}})},
              {"mobilenet_v2", "torchvision's MobileNet, with its tensor names; see --dropout", mobilenet_v2},
              {"mobilenet_v3_small", "the same, version 3",
               [](const ModelRequest& request) { return mobilenet_v3(request, false); }},
              {"mobilenet_v3_large", "the same, with twice the weights",
               [](const ModelRequest& request) { return mobilenet_v3(request, true); }},
          },
      .tasks = {{"classification", "one label per sample: cross-entropy, top-1 and top-5 accuracy",
                 make_classification},
                {"regression", "numbers per sample: mean squared and absolute error", make_regression},
                {"custom", "an imported model that returns its own loss", make_custom}},
      .open_cpu = [] { return std::make_unique<CpuDevice>(); },
  };
}

}  // namespace lockstep
