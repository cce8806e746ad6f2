#pragma once

#include "worker/parallel/layout.h"

// Frozen weights are held once: for all members of an array, and on CPUs for all ranks of a host.
namespace lockstep {

// A file's 16 bits stay 16; all else takes the type of the trained weights.
at::ScalarType held_type(Element stored, at::ScalarType weights);

// A tensor without memory, in the form that hold_frozen() gives one for `members` that differ.
at::Tensor frozen_placeholder(const Slot& slot, at::ScalarType type, std::int64_t members = 1);

// A tensor for each slot, from rank 0's `values` by member and name. It is [members, ...] only if their
// values differ. Collective.
Tensors hold_frozen(const Rank& rank, const std::vector<Slot>& slots, at::ScalarType weights, int members,
                    const std::vector<Arrays>& values);

}  // namespace lockstep
