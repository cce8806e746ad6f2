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

// Where the ranks go, worked out as mpirun does.
struct Placement {
  Hosts hosts;                    // with the slots that make mpirun arrive at the same
  std::vector<int> host_of_rank;  // into `hosts`
  std::string map_by;             // for mpirun
  std::string default_used;       // how the rank count came about, if it was not given

  bool is_on_one_host() const;
  std::vector<std::string> host_names() const;  // by rank
};

// The slots that each host needs if all take as many of the ranks.
int equal_share(int ranks, std::size_t hosts);

// With `shrink`, takes fewer ranks than -np when the slots run out.
Placement place_ranks(const std::vector<Machine>& machines, const LaunchOptions& options, bool shrink);

}  // namespace lockstep
