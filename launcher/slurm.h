#pragma once

#include "launcher/hostfile.h"
#include "launcher/process.h"

namespace lockstep {

// Returns whether this process is inside a Slurm allocation: under sbatch, salloc or srun.
bool in_allocation();

// Returns the job's nodes, or the step's within a step. They have slots only if some node has several tasks.
Hosts allocated_hosts();

// Changes the variables that mpirun and its srun inherit. Afterwards allocated_hosts() gives other slots.
void prepare_allocation_for_mpirun();

// Returns the prefix that runs a command on an allocated node, where ssh may not be allowed.
Command srun_on(const Host& host);

}  // namespace lockstep
