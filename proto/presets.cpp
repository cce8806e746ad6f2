#include "proto/presets.h"

#include <array>

namespace lockstep {
namespace {

constexpr std::array kPresets{
    Preset{"demo", "a small convolutional network on generated digits; needs no download", R"(
task: {model: mnist, dataset: demo}
trainer: {batch_size: 64, num_epochs: 3, lr: 0.05, momentum: 0.9}
)"},
    Preset{"mnist", "the same network on MNIST; the default rate is 0.01 per 128 samples of the global batch",
           R"(
task:
  {model: mnist, dataset: mnist, mean: 0.1307, stddev: 0.3081,
   generated_samples: 60000, generated_eval_samples: 10000}
trainer: {batch_size: 128, num_epochs: 18, lr: [], lr_per_sample: 7.8125e-5, momentum: 0.5}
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
trainer: {batch_size: 128, num_epochs: 18, lr: 0.1, momentum: 0.9, weight_decay: 1e-4, seed: 42}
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
};

}  // namespace

std::span<const Preset> presets() { return kPresets; }

}  // namespace lockstep
