#pragma once

#include <memory>

#include "loader/dataset.h"

namespace lockstep {

// Returns one side of a seeded split of `whole`. Evaluation gets `fraction` of it, and training the rest.
std::unique_ptr<Dataset> hold_out(std::shared_ptr<const Dataset> whole, Split side, double fraction,
                                  std::int64_t seed);

// Returns the samples of `whole` that have these ids, in the order of `ids`.
std::unique_ptr<Dataset> subset(std::shared_ptr<const Dataset> whole, std::vector<std::int64_t> ids);

// Returns the numbers of the samples that hold_out() takes from a data set of `size`, in rising order.
std::vector<std::int64_t> ids_on_side(std::int64_t size, Split side, double fraction, std::int64_t seed);

}  // namespace lockstep
