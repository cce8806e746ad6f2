#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "collectives/communicator.h"

namespace lockstep {

struct CoreShare {
  int cores;         // This rank can keep this many physical cores busy.
  std::string note;  // The note tells the log how the count was chosen.
};

// Splits each host's cores between its ranks. With `rebind`, a rank that mpirun bound by default moves to its
// share, which is near `gpu_pci_address` if that is given. This is a collective call.
CoreShare share_cores(Communicator& host, int local_size, bool rebind, const std::string& gpu_pci_address);

// Returns the tightest CPU quota, in cores, of this process's cgroup and its parents. `root` stands for "/".
std::optional<double> cgroup_cpu_quota(const std::filesystem::path& root = "/");

// Returns the host's memory, or the tightest limit of this process's cgroups if that is lower.
std::int64_t host_memory_bytes(const std::filesystem::path& root = "/");

}  // namespace lockstep
