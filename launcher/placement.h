#pragma once

#include <vector>

#include "launcher/hostfile.h"
#include "launcher/options.h"
#include "launcher/remote.h"

namespace lockstep {

struct Machine {
  Host host;
  Hardware hardware;
};

// A placement says where the ranks go, worked out as mpirun does.
struct Placement {
  Hosts hosts;                    // The slots are set so that mpirun arrives at the same placement.
  std::vector<int> host_of_rank;  // indices into `hosts`
  std::string map_by;             // This is the value of mpirun's --map-by.
  std::string default_used;       // This says how the rank count was chosen, if it was not given.

  bool is_on_one_host() const;
  std::vector<std::string> host_names() const;  // indexed by rank
};

// Returns the slots that each host needs if the ranks are spread evenly.
int equal_share(int ranks, std::size_t hosts);

// With `shrink`, takes fewer ranks than -np when the slots run out.
Placement place_ranks(const std::vector<Machine>& machines, const LaunchOptions& options, bool shrink);

}  // namespace lockstep
