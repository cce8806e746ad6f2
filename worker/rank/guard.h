#pragma once

#include "job/handle.h"

// mpirun kills all ranks within half a second of one's death, which is too soon to save. A rank's guard is
// the process that mpirun watches in its place: it passes a death on only when the survivors have ended.
namespace lockstep {

// If mpirun is killed, the rank saves and stops. The first of these comes before MPI starts. The second comes
// after that, and does nothing under a guard, which asks the rank itself.
void prepare_to_outlive_mpirun();
void stop_when_mpirun_dies();

// Returns in a child process, which is the rank from then on. Does nothing in a process that has started
// threads, since they would stay behind.
void fork_guard();

// Until this is called, the guard passes a death on at once. Does nothing without a guard.
void brief_guard(const JobHandle& job, int rank);

}  // namespace lockstep
