#include "worker/registry.h"

#include "worker/device/cpu_device.h"
#include "worker/models/models.h"
#include "worker/tasks/classification.h"

namespace lockstep {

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
          },
      .tasks = {{"classification", "one label per image: cross-entropy and accuracy", make_classification}},
      .open_cpu = [] { return std::make_unique<CpuDevice>(); },
  };
}

}  // namespace lockstep
