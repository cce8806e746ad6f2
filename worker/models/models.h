#pragma once

#include <array>

#include "worker/models/request.h"

namespace lockstep {

// The image classifiers map [N, channels, size, size] to logits.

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

// AssembleNet maps clips [N, channels, frames, size, size] to logits.
Model assemblenet(const ModelRequest& request);

// The language models map ids [N, T] to logits [N, T, ids].
Model transformer(const ModelRequest& request);
Model bert(const ModelRequest& request);

// The BiLSTM takes features [N, T, embeddings] and each sentence's reversal [N, T, 1]. Each head outputs [N,
// T, tags], and with use_crf also its transition, start and end scores.
Model bilstm(const ModelRequest& request);

// The "generator" makes images from noise [N, latent_size, 1, 1], and the "discriminator" gives each a logit.
Model dcgan(const ModelRequest& request);

// PointNet maps points [N, P, 3] to logits. With feature_transform, it also outputs the transform matrices.
Model pointnet_classifier(const ModelRequest& request);
Model pointnet_segmenter(const ModelRequest& request);

}  // namespace lockstep
