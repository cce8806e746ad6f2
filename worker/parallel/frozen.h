#pragma once

#include "worker/parallel/layout.h"

// Frozen weights are held once: for all members of an array, and on CPUs for all ranks of a host.
namespace lockstep {

// Returns the type of a frozen weight: a 16-bit type stays, and any other becomes the trained weights'.
at::ScalarType held_type(Element stored, at::ScalarType weights);

// Returns a tensor without memory, in the form that hold_frozen() gives to `members` whose values differ.
at::Tensor frozen_placeholder(const Slot& slot, at::ScalarType type, std::int64_t members = 1);

// Returns a tensor for each slot, filled from rank 0's `values`, which are indexed by member and name. A
// tensor is [members, ...] only if the members' values differ. Collective.
Tensors hold_frozen(const Rank& rank, const std::vector<Slot>& slots, at::ScalarType weights, int members,
                    const std::vector<Arrays>& values);

}  // namespace lockstep
