#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "collectives/communicator.h"

namespace lockstep {

struct CoreShare {
  int cores;         // physical cores that this rank can keep busy
  std::string note;  // how that came about, for the log
};

// Splits each host's cores between its ranks. With `rebind`, a rank that mpirun bound without being asked
// to moves to its share, which is near `gpu_pci_address` when that is given. Collective.
CoreShare share_cores(Communicator& host, int local_size, bool rebind, const std::string& gpu_pci_address);

// The tightest CPU quota on this process's cgroup and its parents, in cores. `root` stands for "/".
std::optional<double> cgroup_cpu_quota(const std::filesystem::path& root = "/");

// The host's memory, or the tightest limit on those cgroups.
std::int64_t host_memory_bytes(const std::filesystem::path& root = "/");

}  // namespace lockstep
