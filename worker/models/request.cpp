#include "worker/models/request.h"

#include <fmt/ranges.h>

#include "base/error.h"
#include "proto/config.pb.h"

namespace lockstep {

std::int64_t ModelRequest::image_channels() const {
  if (input.size() != 3)
    throw bad_input("--model {} takes images, but a sample has the shape {}; try --model mlp", config.model(),
                    input);
  return input[0];
}

}  // namespace lockstep
