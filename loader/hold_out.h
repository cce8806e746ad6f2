#pragma once

#include <memory>

#include "loader/dataset.h"

namespace lockstep {

// One side of a seeded cut of `whole`: `fraction` of its samples for evaluation, or the rest for training.
std::unique_ptr<Dataset> hold_out(std::shared_ptr<const Dataset> whole, Split side, double fraction,
                                  std::int64_t seed);

// The samples of `whole` with these ids, in that order.
std::unique_ptr<Dataset> subset(std::shared_ptr<const Dataset> whole, std::vector<std::int64_t> ids);

}  // namespace lockstep
