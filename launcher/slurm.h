#pragma once

#include "launcher/hostfile.h"
#include "launcher/process.h"

namespace lockstep {

// Whether this process is inside a Slurm allocation: under sbatch, salloc or srun.
bool in_allocation();

// Its nodes, or within a step, that step's. They have slots only if it states several tasks for some node.
Hosts allocated_hosts();

// Changes the variables that mpirun and its srun inherit. allocated_hosts() then gives other slots.
void prepare_allocation_for_mpirun();

// What runs a command on one of them, where ssh may not be allowed.
Command srun_on(const Host& host);

}  // namespace lockstep
