#pragma once

#include <array>

#include "worker/registry.h"

// Image classifiers: [N, channels, size, size] in, logits out.
namespace lockstep {

Model mnist_network(const ModelRequest& request);
Model mlp(const ModelRequest& request);

Model mobilenet_v2(const ModelRequest& request);
Model mobilenet_v3(const ModelRequest& request, bool large);

struct ResNetPlan {
  bool bottleneck;
  std::array<int, 4> blocks;
};
Model resnet(const ModelRequest& request, ResNetPlan plan);

}  // namespace lockstep
