#pragma once

#include "job/handle.h"

// mpirun kills all ranks within half a second of one's death, which is too soon to save. So mpirun watches a
// guard process in each rank's place, which passes the rank's death on only when the survivors have exited.
namespace lockstep {

// These two make the rank save and stop if mpirun is killed. Call the first before MPI starts, and the second
// after. The second does nothing under a guard, which signals the rank itself.
void prepare_to_outlive_mpirun();
void stop_when_mpirun_dies();

// Forks, and returns in the child, which is the rank from then on; the parent becomes its guard. It does
// nothing in a process that has started threads, since a fork would leave them behind.
void fork_guard();

// A Python rank has threads before it reaches Lockstep, so trainrun starts it through run_under_guard(). The
// rank then calls adopt_guard(), which returns whether its parent is such a guard.
[[noreturn]] void run_under_guard(std::vector<std::string> command);
bool adopt_guard();

// Tells the guard, if there is one, how to reach the job. Until then, the guard passes a death on at once.
void brief_guard(const JobHandle& job, int rank);

}  // namespace lockstep
