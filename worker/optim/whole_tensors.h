#pragma once

#include "worker/parallel/buckets.h"

namespace lockstep {

// What a rule's PerTensorUpdate works on. A tensor's number is its slot x members + its member.
struct WholeTensors {
  const ParameterStore& store;
  const Buckets& buckets;
  Rank rank;
  std::vector<std::size_t> slots;  // the rule's, in order
  // Laid out as the weights. If the buckets are sharded, only this rank's own ranges are filled, and read
  // afterwards. The stage may overwrite the rest.
  at::Tensor directions;
  at::Tensor step_scales;  // by tensor, in float64: the stage's factor on its rate
  at::Tensor has_decay;    // by tensor, on the host
};

}  // namespace lockstep
