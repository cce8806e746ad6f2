#pragma once

#include <map>
#include <memory>

#include "loader/image/image_dataset.h"
#include "loader/read_options.h"
#include "worker/core/tensors.h"

namespace lockstep {

struct ImageSettings {
  ImageShape shape;
  int resize_side;  // The shorter side is resized to this length before the centre crop.
  std::vector<double> mean;
  std::vector<double> stddev;
  at::ScalarType dtype;
  Augmentation augmentation;           // Only training is augmented.
  std::optional<bool> keep_on_device;  // Without a value, the pipeline chooses.
  Shape target_shape;                  // An imported model takes targets of this shape, which may be empty.
};

// Returns the layout of a target that covers the image, and so moves with it. Reports the data as ambiguous
// if a target has rows and columns that don't cover the image, and `augmentation` would move it.
std::optional<Planes> moving_target(const Column& targets, ImageShape image, const Augmentation& augmentation,
                                    const ReadOptions& read_options);

// An ImagePipeline takes images from their source to the model's input.
class ImagePipeline {
 public:
  ImagePipeline(at::Device device, ImageSettings settings);

  // Returns one sample's shape, as the model gets it.
  Shape shape() const;
  // Returns the source's images, augmented if the split is for training. Unless `frames` is 0, a sample is a
  // clip of that many frames.
  std::shared_ptr<const Dataset> open(const std::shared_ptr<const ImageSource>& source, const Column& targets,
                                      std::int64_t frames, Split split, const ReadOptions& read_options = {});

  const ImageSettings& settings() const { return settings_; }

  // Returns a batch's first field on the device, normalised, as [N, C, H, W] or [N, C, frames, H, W].
  at::Tensor prepare(const at::Tensor& field, Split split, bool channels_last) const;
  // Maps one prepared image [C, H, W] back to [0, 1].
  at::Tensor restored(const at::Tensor& image) const;

 private:
  struct Part {
    bool augmented = false;
    bool repeats_edge = false;
    at::Tensor resident;  // This holds all images if they stay on the device, in a black frame if augmented.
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
