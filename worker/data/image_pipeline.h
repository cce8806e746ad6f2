#pragma once

#include <map>
#include <memory>

#include "loader/image/image_dataset.h"
#include "worker/tasks/context.h"

namespace lockstep {

// Images, from their source to the model's input.
class ImagePipeline {
 public:
  explicit ImagePipeline(const Context& context);

  // Of one sample.
  Shape shape() const;
  // With the augmentation that the split gets. Unless `frames` is 0, a sample is a clip of that many.
  std::shared_ptr<const Dataset> open(const std::shared_ptr<const ImageSource>& source, const Column& targets,
                                      std::int64_t frames, Split split);

  // A batch's first field, on the device, as normalised [N, C, H, W] or [N, C, frames, H, W].
  at::Tensor prepare(const at::Tensor& field, Split split, bool channels_last) const;

 private:
  struct Part {
    bool augmented = false;
    at::Tensor resident;  // all images, when they live on the device; if augmented, in a black frame
  };

  at::Tensor gather(const Part& part, const at::Tensor& plans) const;

  const Context& context_;
  ImageShape shape_;
  std::int64_t frames_ = 0;
  std::map<Split, Part> parts_;
  at::Tensor scale_;
  at::Tensor shift_;
  at::Tensor framed_positions_;
};

}  // namespace lockstep
