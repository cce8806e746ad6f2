#pragma once

#include <memory>

#include "loader/dataset.h"

namespace lockstep {

// One side of a seeded cut of `whole`: `fraction` of its samples for evaluation, or the rest for training.
std::unique_ptr<Dataset> hold_out(std::shared_ptr<const Dataset> whole, Split side, double fraction,
                                  std::int64_t seed);

}  // namespace lockstep
