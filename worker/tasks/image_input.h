#pragma once

#include <map>
#include <memory>

#include "loader/image/image_dataset.h"
#include "worker/context.h"

namespace lockstep {

// The configured image data, from its files to the model's input.
class ImageInput {
 public:
  // Downloads if asked to, and opens the splits that the mode uses.
  explicit ImageInput(const Context& context);

  std::int64_t classes() const { return classes_; }
  const Dataset& dataset(Split split) const { return *parts_.at(split).dataset; }

  // A batch's first field, on the device, as normalised [N, C, H, W].
  at::Tensor prepare(const at::Tensor& field, Split split) const;

 private:
  struct Part {
    std::unique_ptr<ImageDataset> dataset;
    bool augmented = false;
    at::Tensor resident;  // all images, when they live on the device; if augmented, in a black frame
  };

  void open(Split split, const Context& context);
  at::Tensor gather(const Part& part, const at::Tensor& plans) const;

  ImageShape shape_;
  bool channels_last_;
  std::int64_t classes_ = 0;
  std::map<Split, Part> parts_;
  at::Tensor scale_;
  at::Tensor shift_;
  at::Tensor framed_positions_;
};

}  // namespace lockstep
