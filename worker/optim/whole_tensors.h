#pragma once

#include "worker/parallel/buckets.h"

namespace lockstep {

// WholeTensors are what a rule's PerTensorUpdate works on. A tensor's number is its slot x members + member.
struct WholeTensors {
  const ParameterStore& store;
  const Buckets& buckets;
  Rank rank;
  std::vector<std::size_t> slots;  // The rule updates these slots, which are sorted.
  // The directions are laid out like the weights. With sharded buckets, only this rank's ranges are filled
  // and later read, and the per-tensor update may overwrite the rest.
  at::Tensor directions;
  at::Tensor step_scales;  // The per-tensor update sets this float64 factor on each tensor's rate.
  at::Tensor has_decay;    // indexed by tensor, on the host
};

}  // namespace lockstep
