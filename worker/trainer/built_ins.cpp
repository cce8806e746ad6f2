#include "worker/device/cpu_device.h"
#include "worker/models/models.h"
#include "worker/modes/modes.h"
#include "worker/tasks/tasks.h"
#include "worker/trainer/trainer.h"

namespace lockstep {

Registry built_ins() {
  using enum Registry::ModelEntry::Takes;
  const auto resnet_of = [](ResNetPlan plan) {
    return [plan](const ModelRequest& request) { return resnet(request, plan); };
  };
  return {
      .models =
          {
              {"mnist", "two 5x5 convolutions with BatchNorm, and two linear layers", mnist_network, "",
               kImages},
              {"convnet", "stages of 3x3 convolutions with BatchNorm; see --hidden_sizes and --num_layers",
               convnet, "", kImages, "hidden_sizes dropout num_layers"},
              {"mlp", "linear layers with ReLU; see --hidden_sizes and --dropout", mlp, "", kFeatures,
               "hidden_sizes dropout"},
              {"resnet18", "torchvision's ResNet, with its tensor names; see --stem",
               resnet_of({false, {2, 2, 2, 2}}), "", kImages, "stem"},
              {"resnet34", "the same, with 34 layers", resnet_of({false, {3, 4, 6, 3}}), "", kImages, "stem"},
              {"resnet50", "the same, with 50 layers in bottleneck blocks", resnet_of({true, {3, 4, 6, 3}}),
               "", kImages, "stem"},
              {"resnet101", "the same, with 101 layers", resnet_of({true, {3, 4, 23, 3}}), "", kImages,
               "stem"},
              {"resnet152", "the same, with 152 layers", resnet_of({true, {3, 8, 36, 3}}), "", kImages,
               "stem"},
              {"mobilenet_v2", "torchvision's MobileNet, with its tensor names; see --dropout", mobilenet_v2,
               "", kImages, "dropout"},
              {"mobilenet_v3_small", "the same, version 3",
               [](const ModelRequest& request) { return mobilenet_v3(request, false); }, "", kImages,
               "dropout"},
              {"mobilenet_v3_large", "the same, with twice the weights",
               [](const ModelRequest& request) { return mobilenet_v3(request, true); }, "", kImages,
               "dropout"},
              {"assemblenet", "RGB and motion stems, and (2+1)-D blocks wired by --blocks", assemblenet, "",
               kFeatures, "dropout num_layers blocks"},
              {"transformer", "causal attention, with sinusoidal positions; see --width", transformer,
               "transformer", kFeatures, "dropout num_layers num_heads feed_forward_size"},
              {"bert", "attention both ways, with learned positions", bert, "bert", kFeatures,
               "dropout num_layers num_heads feed_forward_size"},
              {"bilstm", "residual BiLSTMs over words and their endings; see --use_crf", bilstm, "tagger",
               kFeatures, "dropout num_layers"},
              {"dcgan", "a generator and a discriminator of 4x4 convolutions", dcgan, "dcgan"},
              {"pointnet_cls", "PointNet; see --feature_transform", pointnet_classifier, "pointnet_cls",
               kFeatures, "dropout"},
              {"pointnet_seg", "the same, with an output for each point", pointnet_segmenter, "pointnet_seg"},
          },
      .tasks =
          {
              {"classification", "one label per sample: cross-entropy, top-1 and top-5 accuracy",
               make_classification, "label_smoothing mixup cutmix"},
              {"regression", "numbers per sample: mean squared and absolute error", make_regression},
              {"custom", "an imported model that returns its own loss", make_custom},
              {"transformer", "the next token: perplexity", make_causal_language_model,
               "width sequence_length vocab_size vocab_file"},
              {"bert", "masked tokens: perplexity", make_masked_language_model,
               "width sequence_length vocab_size vocab_file mask_fraction mask_token"},
              {"dcgan", "images from noise, against a discriminator", make_gan,
               "latent_size generator_width discriminator_width"},
              {"pointnet_cls", "one label per point cloud: accuracy", make_shape_classification,
               "num_points feature_transform class_choice"},
              {"pointnet_seg", "one part per point: accuracy and mean IoU", make_part_segmentation,
               "num_points feature_transform class_choice"},
              {"tagger", "tags for each word: accuracy and F1", make_tagger,
               "width sequence_length vocab_size vocab_file tag_columns use_crf word_dropout"},
              {"video", "one label per clip: accuracy", make_video_classification,
               "width label_smoothing mixup cutmix num_frames"},
              {"multitask", "several classifications on one backbone", make_multitask,
               "width tasks task_weights task_sampler"},
          },
      .open_cpu = [] { return std::make_unique<CpuDevice>(); },
      .optimizers = built_in_optimizers(),
      .schedules = built_in_schedules(),
      .modes = {train_mode(), eval_mode(), train_and_eval_mode(), train_and_post_eval_mode(),
                continuous_eval_mode(), continuous_finetuning_mode(), tune_mode(), bench_data_mode(),
                doctor_mode(), predict_mode(), example_mode(), predict_example_mode()},
  };
}

}  // namespace lockstep
