#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

namespace lockstep {

// Starts a command in its own process group, which keeps this process's signals away from it and lets one
// signal end it with all its descendants. `descriptors` maps the child's descriptor numbers to ours. Standard
// input is empty unless it is mapped.
pid_t spawn_in_own_group(std::vector<std::string> command, const std::map<int, int>& descriptors);

// Returns the parent that this process had at the first call. A child forked later gets the same answer,
// and one that has lost it in an exec may assign it.
pid_t& first_parent();

// Kills the process group of `leader`, and reaps the leader.
void end_group(pid_t leader);

}  // namespace lockstep
