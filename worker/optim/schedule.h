#pragma once

#include <cstdint>

#include "proto/config.pb.h"

namespace lockstep {

// The learning rate of the update that follows `step` finished ones, in `epoch` of a run that ends at
// `last_step`. It has no state, so a resumed run needs none.
double learning_rate(const TrainerConfig& config, int member, std::int64_t step, std::int64_t epoch,
                     std::int64_t last_step);

}  // namespace lockstep
