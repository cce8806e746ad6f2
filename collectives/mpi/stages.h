#pragma once

#include <mpi.h>

#include <deque>
#include <functional>

#include "collectives/communicator.h"

// A collective becomes a queue of small stages. Pieces stay in cache, keep counts within MPI's int, and show
// progress on a slow link.
namespace lockstep {

class HostWindow;
class SharedRegion;

// A stage is called until it returns true. It never blocks, since a blocked call can neither time out nor
// give up its core.
using Stage = std::function<bool()>;
using Stages = std::deque<Stage>;

void check_mpi(int status);

// Plans any collective with MPI's own, over the `ranks` of `group`.
void plan_with_mpi(const Collective& collective, MPI_Comm group, int rank, int ranks, Stages& stages);

// Plans an all-reduce through the window; on one host, also a reduce-scatter or an all-gather. `rounds`
// counts the passes through the staging buffers.
void plan_with_window(const Collective& collective, HostWindow& window, std::uint64_t& rounds,
                      Stages& stages);

// Plans any collective but a broadcast on one host, for a buffer in `region`. No data goes through the
// window.
void plan_in_place(const Collective& collective, const std::shared_ptr<SharedRegion>& region,
                   HostWindow& window, std::uint64_t& rounds, Stages& stages);

}  // namespace lockstep
