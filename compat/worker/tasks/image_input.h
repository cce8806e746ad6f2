#pragma once

#include "worker/data/image_pipeline.h"

namespace lockstep {

using ImageInput = ImagePipeline;

}  // namespace lockstep
