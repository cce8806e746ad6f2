#pragma once

#include "worker/context.h"
#include "worker/tasks/settings.h"

namespace lockstep {

class ImageInput : public ImagePipeline {
 public:
  explicit ImageInput(const Context& context)
      : ImagePipeline(context.device.where(), image_settings(context)) {}
};

}  // namespace lockstep
