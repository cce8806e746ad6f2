#pragma once

#include <map>
#include <memory>

#include "loader/image/image_dataset.h"
#include "worker/context.h"

namespace lockstep {

// Images, from their source to the model's input.
class ImageInput {
 public:
  explicit ImageInput(const Context& context);

  Shape shape() const { return {shape_.channels, shape_.height, shape_.width}; }
  // With the augmentation that the split gets.
  std::shared_ptr<const Dataset> open(const std::shared_ptr<const ImageSource>& source, const Column& targets,
                                      Split split);

  // A batch's first field, on the device, as normalised [N, C, H, W].
  at::Tensor prepare(const at::Tensor& field, Split split, bool channels_last) const;

 private:
  struct Part {
    bool augmented = false;
    at::Tensor resident;  // all images, when they live on the device; if augmented, in a black frame
  };

  at::Tensor gather(const Part& part, const at::Tensor& plans) const;

  const Context& context_;
  ImageShape shape_;
  std::map<Split, Part> parts_;
  at::Tensor scale_;
  at::Tensor shift_;
  at::Tensor framed_positions_;
};

}  // namespace lockstep
