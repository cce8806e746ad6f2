#pragma once

#include <array>

#include "worker/models/request.h"

namespace lockstep {

// Image classifiers: [N, channels, size, size] in, logits out.

Model mnist_network(const ModelRequest& request);
Model convnet(const ModelRequest& request);
Model mlp(const ModelRequest& request);

Model mobilenet_v2(const ModelRequest& request);
Model mobilenet_v3(const ModelRequest& request, bool large);

struct ResNetPlan {
  bool bottleneck;
  std::array<int, 4> blocks;
};
Model resnet(const ModelRequest& request, ResNetPlan plan);

// [N, channels, frames, size, size] in, logits out.
Model assemblenet(const ModelRequest& request);

// Ids [N, T] in, logits [N, T, ids] out.
Model transformer(const ModelRequest& request);
Model bert(const ModelRequest& request);

// Features [N, T, embeddings] and each sentence's reversal [N, T, 1] in. Each head gives [N, T, tags], and
// with use_crf its transitions, start and end.
Model bilstm(const ModelRequest& request);

// The "generator" makes images from noise [N, latent_size, 1, 1], and the "discriminator" gives each a logit.
Model dcgan(const ModelRequest& request);

// Points [N, P, 3] in. Logits come out, and with feature_transform its matrices.
Model pointnet_classifier(const ModelRequest& request);
Model pointnet_segmenter(const ModelRequest& request);

}  // namespace lockstep
