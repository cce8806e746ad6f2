#pragma once

#include "worker/context.h"
#include "worker/parallel/layout.h"

namespace lockstep {

inline at::ScalarType weight_type(const Config& config) {
  return config.runtime().dtype() == "float64" ? at::kDouble : at::kFloat;
}

inline at::Tensor flat_zeros(const Context& context, std::int64_t length, at::ScalarType type) {
  return flat_zeros(context.rank(), length, type);
}

}  // namespace lockstep
