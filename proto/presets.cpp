#include "proto/presets.h"

#include <array>

namespace lockstep {
namespace {

constexpr std::array kPresets{
    Preset{"demo", "a small convolutional network on generated digits; needs no download", R"(
task: {model: mnist, dataset: demo}
trainer: {batch_size: 64, num_epochs: 3, lr: 0.05, momentum: 0.9}
)"},
    Preset{"plain", "the schema's own defaults, which lockstep.fit starts from", "task: {experiment: plain}"},
    Preset{"mnist", "the same network on MNIST; the default rate is 0.01 per 128 samples of the global batch",
           R"(
task:
  {model: mnist, dataset: mnist, mean: 0.1307, stddev: 0.3081,
   generated_samples: 60000, generated_eval_samples: 10000}
trainer: {batch_size: 128, num_epochs: 18, lr: [], lr_per_sample: 7.8125e-5, momentum: 0.5}
)"},
    Preset{"fashion", "a small convolutional network with Muon, which passes 93% on Fashion-MNIST", R"(
task:
  {model: convnet, hidden_sizes: [32, 64], dataset: fashion_mnist, mean: 0.286, stddev: 0.353,
   label_smoothing: 0.2, generated_samples: 60000, generated_eval_samples: 10000}
trainer:
  {mode: train_and_post_eval, global_batch_size: 192, num_epochs: 3, optimizer: muon, lr: 0.0235, momentum: 0.89,
   nesterov: true, weight_decay: 0.145, param_groups: [{match: fc, lr_scale: 0.2}], lr_scheduler_type: linear,
   warmup_ratio: 0.05}
)"},
    Preset{"cifar10", "ResNet-18 with a 3x3 stem on CIFAR-10, with random crops and flips", R"(
task:
  {model: resnet18, stem: cifar, dataset: cifar10, image_size: 32, channels: 3,
   mean: [0.4914, 0.4822, 0.4465], stddev: [0.2023, 0.1994, 0.2010], crop_padding: 4, flip: true,
   generated_samples: 50000, generated_eval_samples: 10000}
trainer: {batch_size: 128, num_epochs: 20, lr: 0.1, momentum: 0.9, weight_decay: 5e-4, seed: 42}
)"},
    Preset{"imagenet", "ResNet-50 on ImageNet in class folders or tar shards, with random resized crops", R"(
task:
  {model: resnet50, dataset: imagenet, image_size: 224, resize_size: 256, channels: 3,
   mean: [0.485, 0.456, 0.406], stddev: [0.229, 0.224, 0.225], random_resized_crop: true, flip: true,
   generated_samples: 1200000, generated_eval_samples: 50000}
trainer:
  {batch_size: 128, num_epochs: 18, lr: 0.1, momentum: 0.9, weight_decay: 1e-4, lr_scheduler_type: staircase,
   warmup_epochs: 0.9, seed: 42}
)"},
    Preset{"mobilenet", "MobileNet V3-small on CIFAR-10, with Adam", R"(
task:
  {model: mobilenet_v3_small, dropout: 0.2, dataset: cifar10, image_size: 32, channels: 3,
   mean: [0.4914, 0.4822, 0.4465], stddev: [0.2023, 0.1994, 0.2010],
   generated_samples: 50000, generated_eval_samples: 10000}
trainer:
  {batch_size: 1024, num_epochs: 14, optimizer: adam, lr: 0.01, lr_scheduler_type: step, step_size: 20,
   gamma: 0.5, seed: 13452}
)"},
    Preset{"transformer", "a causal language model on text or token files", R"(
task: {kind: transformer, model: transformer, dataset: wikitext-2, dropout: 0.2}
trainer:
  {batch_size: 32, num_epochs: 10, optimizer: adam, lr: 0.002, lr_scheduler_type: step, step_size: 5,
   gamma: 0.25, clip_norm: 1, seed: 1117}
)"},
    Preset{"bert", "a masked language model on text or token files", R"(
task:
  {kind: bert, model: bert, dataset: wikitext-2, width: 512, num_layers: 8, num_heads: 8,
   feed_forward_size: 2048, dropout: 0.1}
trainer:
  {batch_size: 32, num_epochs: 40, optimizer: adamw, lr: 2e-4, weight_decay: 0.01, warmup_steps: 100,
   clip_norm: 1, seed: 1117}
)"},
    Preset{"dcgan", "a GAN on MNIST, or any images; writes grids of samples", R"(
task: {kind: dcgan, model: dcgan, dataset: mnist, image_size: 64}
trainer: {batch_size: 128, num_epochs: 25, optimizer: adam, lr: 2e-4, beta1: 0.5, seed: 1117}
)"},
    Preset{"pointnet_cls", "PointNet classifies the shapes of ShapeNet-part or ModelNet", R"(
task: {kind: pointnet_cls, model: pointnet_cls, dataset: shapenet, dropout: 0.3}
trainer:
  {batch_size: 32, num_epochs: 250, optimizer: adam, lr: 0.001, lr_scheduler_type: step, step_size: 20,
   gamma: 0.5, seed: 1117}
)"},
    Preset{"pointnet_seg", "PointNet finds the parts of ShapeNet-part's shapes", R"(
task: {kind: pointnet_seg, model: pointnet_seg, dataset: shapenet}
trainer:
  {batch_size: 32, num_epochs: 25, optimizer: adam, lr: 0.001, lr_scheduler_type: step, step_size: 20,
   gamma: 0.5, seed: 1117}
)"},
    Preset{"tagger", "a BiLSTM tags the words of CoNLL or CoNLL-U files", R"(
task: {kind: tagger, model: bilstm, dataset: conll, sequence_length: 128, dropout: 0.3, word_dropout: 0.25}
trainer: {batch_size: 16, num_epochs: 10, optimizer: adam, lr: 0.003, clip_norm: 5}
)"},
    Preset{"video", "an AssembleNet-style classifier on folders of frames or .npy clips", R"(
task:
  {kind: video, model: assemblenet, dataset: video, width: 32, image_size: 112, channels: 3,
   generated_samples: 1024, generated_eval_samples: 128}
trainer: {batch_size: 8, num_epochs: 30, optimizer: adam, lr: 0.001}
)"},
    Preset{"multitask", "one backbone, with a head for each data set in datadir", R"(
task: {kind: multitask, model: mnist, dataset: multitask}
trainer: {batch_size: 64, num_epochs: 10, lr: 0.02, momentum: 0.9}
)"},
};

}  // namespace

std::span<const Preset> presets() { return kPresets; }

}  // namespace lockstep
