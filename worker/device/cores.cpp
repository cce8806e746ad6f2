#include "worker/device/cores.h"

#include <hwloc.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>
#include <vector>

#include "base/child.h"
#include "base/files.h"
#include "base/text.h"
#include "collectives/exchange.h"
#include "job/handle.h"

namespace lockstep {
namespace {

using CpuSet = std::unique_ptr<hwloc_bitmap_s, decltype(&hwloc_bitmap_free)>;
using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;

CpuSet empty_set() { return {hwloc_bitmap_alloc(), hwloc_bitmap_free}; }

std::string to_text(const CpuSet& set) {
  std::array<char, 1024> text{};
  hwloc_bitmap_list_snprintf(text.data(), text.size(), set.get());
  return text.data();
}

Topology load_topology() {
  hwloc_topology_t raw = nullptr;
  if (hwloc_topology_init(&raw) != 0) throw failure("cannot start hwloc");
  Topology topology(raw, hwloc_topology_destroy);
  hwloc_topology_set_flags(raw, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  if (hwloc_topology_load(raw) != 0)
    throw failure("cannot read this host's processors: {}", describe_errno());
  return topology;
}

CpuSet affinity_of(const Topology& topology, pid_t process) {
  CpuSet set = empty_set();
  if (hwloc_get_proc_cpubind(topology.get(), process, set.get(), HWLOC_CPUBIND_THREAD) != 0) {
    hwloc_bitmap_copy(set.get(), hwloc_topology_get_allowed_cpuset(topology.get()));
  }
  return set;
}

// Returns, for each core, those of its hardware threads that are in `pool`.
std::vector<CpuSet> cores_in(const Topology& topology, const CpuSet& pool) {
  std::vector<CpuSet> cores;
  const int depth = hwloc_get_type_or_below_depth(topology.get(), HWLOC_OBJ_CORE);
  for (hwloc_obj_t core = nullptr;
       (core = hwloc_get_next_obj_by_depth(topology.get(), depth, core)) != nullptr;) {
    if (hwloc_bitmap_intersects(core->cpuset, pool.get()) == 0) continue;
    hwloc_bitmap_and(cores.emplace_back(empty_set()).get(), core->cpuset, pool.get());
  }
  return cores;
}

void narrow_to_gpu(CpuSet& pool, const std::string& pci_address) {
  const auto list = try_read_file(fmt::format("/sys/bus/pci/devices/{}/local_cpulist", pci_address));
  const CpuSet near = empty_set();
  if (!list || hwloc_bitmap_list_sscanf(near.get(), std::string(trim(*list)).c_str()) != 0) return;
  if (hwloc_bitmap_intersects(near.get(), pool.get()) != 0)
    hwloc_bitmap_and(pool.get(), pool.get(), near.get());
}

// By default, mpirun binds each of one or two ranks to a single core. Its environment doesn't say whether the
// user asked for that, but its command line does, and so does a wrapper such as taskset.
bool binding_was_left_open() {
  if (const auto said = environment_value(kBindingVariable)) return said == "share";
  if (environment_value("OMPI_COMMAND") != program_invocation_short_name) return false;
  for (const char* policy : {"PRTE_MCA_hwloc_default_binding_policy", "OMPI_MCA_hwloc_base_binding_policy"}) {
    if (environment_value(policy)) return false;
  }
  const std::string command =
      to_lower(try_read_file(fmt::format("/proc/{}/cmdline", first_parent())).value_or(""));
  return std::ranges::none_of(
      std::array{"-bind-to", "-cpu-set", "-cpu-list", "-cpus-per-", "rankfile", ":pe=", ":pe-list="},
      [&](const char* flag) { return command.find(flag) != std::string::npos; });
}

std::optional<double> quota_in(const fs::path& group) {
  const auto words_in = [&](const char* name) { return try_read_file(group / name).value_or("") + " "; };
  // cgroup v2 has one file with both the quota and the period; v1 has a file for each.
  const auto words =
      split(words_in("cpu.max") + words_in("cpu.cfs_quota_us") + words_in("cpu.cfs_period_us"), " \n");
  if (words.size() != 2) return std::nullopt;
  const double quota = parse_number<double>(words[0]).value_or(0);
  const double period = parse_number<double>(words[1]).value_or(0);
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

}  // namespace

namespace {

// Returns the folders of this process's cgroups that have `controller`, and of their parents.
std::vector<fs::path> cgroup_folders(const fs::path& root, std::string_view controller) {
  std::vector<fs::path> folders;
  for (const std::string& line : split(try_read_file(root / "proc/self/cgroup").value_or(""), "\n")) {
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && std::ranges::count(split(controllers, ","), controller) == 0) continue;
    const fs::path mount = root / "sys/fs/cgroup" / controllers;
    for (fs::path group = fs::path(line.substr(second + 1)).relative_path();; group = group.parent_path()) {
      folders.push_back(mount / group);
      if (group.empty()) break;
    }
  }
  return folders;
}

}  // namespace

std::optional<double> cgroup_cpu_quota(const fs::path& root) {
  std::optional<double> tightest;
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    if (const auto quota = quota_in(folder)) tightest = std::min(*quota, tightest.value_or(*quota));
  }
  return tightest;
}

std::int64_t host_memory_bytes(const fs::path& root) {
  std::int64_t bytes = ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE);
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    for (const char* limit : {"memory.max", "memory.limit_in_bytes"})
      bytes = std::min(
          bytes,
          parse_number<std::int64_t>(trim(try_read_file(folder / limit).value_or(""))).value_or(bytes));
  }
  return bytes;
}

CoreShare share_cores(Communicator& host, int local_size, bool rebind, const std::string& gpu_pci_address) {
  const Topology topology = load_topology();
  const CpuSet given = affinity_of(topology, ::getpid());
  const bool moving = rebind && binding_was_left_open();
  // trainrun leaves its ranks unbound, so under trainrun any narrower mask is the user's.
  CpuSet pool =
      affinity_of(topology, moving && !environment_value(kBindingVariable) ? first_parent() : ::getpid());
  if (moving && !gpu_pci_address.empty()) narrow_to_gpu(pool, gpu_pci_address);

  const auto pools = gather_texts(host, host_name() + " " + to_text(pool));
  const auto local_pool = pools.begin() + host.rank();
  const auto cores = cores_in(topology, pool);
  const std::ptrdiff_t each = std::ssize(cores) / std::ranges::count(pools, *local_pool);
  if (moving && each > 0) {
    const std::ptrdiff_t first = each * std::count(pools.begin(), local_pool, *local_pool);
    hwloc_bitmap_zero(pool.get());
    for (std::ptrdiff_t i = first; i < first + each; ++i)
      hwloc_bitmap_or(pool.get(), pool.get(), cores[i].get());
  }
  if (moving) hwloc_set_cpubind(topology.get(), pool.get(), HWLOC_CPUBIND_PROCESS);

  const CpuSet now = affinity_of(topology, ::getpid());
  CoreShare share{static_cast<int>(std::max<std::ptrdiff_t>(each, 1)), "affinity " + to_text(now)};
  if (hwloc_bitmap_isequal(now.get(), given.get()) == 0) {
    share.note += fmt::format(", moved from mpirun's {}", to_text(given));
  } else if (!moving && std::ssize(cores_in(topology, affinity_of(topology, first_parent()))) >=
                            2L * local_size * share.cores) {
    share.note += ", which leaves cores idle; see mpirun --bind-to none";
  }
  // A Slurm cluster may neither bind nor confine srun's tasks, so the affinity can exceed what was granted.
  const int granted = parse_number<int>(environment_value("SLURM_CPUS_PER_TASK").value_or("")).value_or(0);
  if (granted > 0 && granted < share.cores &&
      environment_value("SLURM_STEP_NUM_TASKS") == std::to_string(host.size()) &&
      !environment_value("OMPI_COMMAND")) {
    share.cores = granted;
    share.note += fmt::format(", Slurm's {}", count_of(granted, "CPU"));
  }
  if (const auto quota = cgroup_cpu_quota(); quota && *quota / local_size < share.cores) {
    share.cores = std::max(1, static_cast<int>(*quota / local_size));
    share.note += fmt::format(", cgroup quota of {:g} cores", *quota);
  }
  return share;
}

}  // namespace lockstep
