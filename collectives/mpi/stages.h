#pragma once

#include <deque>
#include <functional>

#include "collectives/communicator.h"

// A collective becomes a queue of small stages. Pieces stay in cache, keep counts within MPI's int, and show
// progress on a slow link.
namespace lockstep {

class HostWindow;
class SharedRegion;

// Is called until it returns true. Never blocks, since a blocked call can neither time out nor give up its
// core.
using Stage = std::function<bool()>;
using Stages = std::deque<Stage>;

// With MPI's own collectives, over all `ranks`.
void plan_with_mpi(const Collective& collective, int rank, int ranks, Stages& stages);

// An all-reduce; or on one host, a reduce-scatter or an all-gather too. `rounds` counts the passes through
// the staging buffers.
void plan_with_window(const Collective& collective, HostWindow& window, std::uint64_t& rounds,
                      Stages& stages);

// Those three or an all-to-all on one host, for a buffer in `region`. Nothing goes through the window.
void plan_in_place(const Collective& collective, const std::shared_ptr<SharedRegion>& region,
                   HostWindow& window, std::uint64_t& rounds, Stages& stages);

}  // namespace lockstep
