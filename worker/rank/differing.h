#pragma once

#include "worker/rank/rank.h"

namespace lockstep {

// Gives every rank rank 0's values of the tensors. Those that are equal already are not written to, so ranks
// that map one file keep sharing its pages. Collective.
void broadcast_where_different(const Rank& rank, const Tensors& tensors);

}  // namespace lockstep
