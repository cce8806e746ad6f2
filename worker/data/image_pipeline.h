#pragma once

#include <map>
#include <memory>

#include "loader/image/image_dataset.h"
#include "loader/read_options.h"
#include "worker/core/tensors.h"

namespace lockstep {

struct ImageSettings {
  ImageShape shape;
  int resize_side;  // the shorter side before the centre crop
  std::vector<double> mean;
  std::vector<double> stddev;
  at::ScalarType dtype;
  Augmentation augmentation;           // in training
  std::optional<bool> keep_on_device;  // empty chooses
  Shape target_shape;                  // as an imported model takes it; may be empty
};

// Whether a target covers the image, and so moves with it. Raises a doubt if it has rows and columns that
// don't, and `augmentation` would move the image without them.
std::optional<Planes> moving_target(const Column& targets, ImageShape image, const Augmentation& augmentation,
                                    const ReadOptions& read_options);

// Images, from their source to the model's input.
class ImagePipeline {
 public:
  ImagePipeline(at::Device device, ImageSettings settings);

  // One sample's shape, as the model gets it.
  Shape shape() const;
  // The source's images, augmented if the split is for training. Unless `frames` is 0, a sample is a clip of
  // that many.
  std::shared_ptr<const Dataset> open(const std::shared_ptr<const ImageSource>& source, const Column& targets,
                                      std::int64_t frames, Split split, const ReadOptions& read_options = {});

  const ImageSettings& settings() const { return settings_; }

  // A batch's first field, on the device, as normalised [N, C, H, W] or [N, C, frames, H, W].
  at::Tensor prepare(const at::Tensor& field, Split split, bool channels_last) const;
  // One such image [C, H, W], back in [0, 1].
  at::Tensor restored(const at::Tensor& image) const;

 private:
  struct Part {
    bool augmented = false;
    bool repeats_edge = false;
    at::Tensor resident;  // all images, when they live on the device; if augmented, in a black frame
  };

  PixelColumn resized_like_the_image(const Column& targets, Planes planes, ImageShape stored) const;
  at::Tensor gather(const Part& part, const at::Tensor& plans) const;

  at::Device device_;
  const ImageSettings settings_;
  ImageShape shape_;
  std::int64_t frames_ = 0;
  std::map<Split, Part> parts_;
  at::Tensor scale_;
  at::Tensor shift_;
  at::Tensor framed_positions_;
};

}  // namespace lockstep
