#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

namespace lockstep {

// Starts a command in a process group of its own, which keeps this process's signals away from it, and lets
// one signal end it with all that it starts. `descriptors` are ours, by the child's number; without one for
// it, standard input is empty.
pid_t spawn_in_own_group(std::vector<std::string> command, const std::map<int, int>& descriptors);

// The parent that this process had at the first call. A child that it forks later gets the same answer.
pid_t first_parent();

// Kills that group, and reaps its leader.
void end_group(pid_t leader);

}  // namespace lockstep
