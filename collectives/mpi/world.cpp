#include "collectives/mpi/world.h"

#include <fmt/ranges.h>
#include <mpi.h>
#include <unistd.h>

#include <array>
#include <cstdlib>

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/slurm.h"
#include "base/text.h"
#include "collectives/mpi/host_window.h"

namespace lockstep {
namespace {

struct LauncherVariables {
  std::string_view launcher;
  const char* rank;
  const char* size;
  const char* local_size;
};

// Slurm comes last, because the other launchers leave its variables set when they run inside a Slurm job.
constexpr std::array kLaunchers{
    LauncherVariables{"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"},
    LauncherVariables{"torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"},
    LauncherVariables{"a PMI launcher", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"},
    LauncherVariables{"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""},
};

#ifdef OPEN_MPI
constexpr int kOpenMpiVersion = OMPI_MAJOR_VERSION;
#else
constexpr int kOpenMpiVersion = 0;
#endif

std::optional<int> environment_number(const char* name) {
  return parse_number<int>(environment_value(name).value_or(""));
}

// Returns Slurm's task count for this node, or nothing if Slurm has started only another launcher's daemons.
std::optional<int> tasks_on_this_node(int ranks) {
  const std::vector<int> tasks = counts_by_node(environment_value("SLURM_STEP_TASKS_PER_NODE").value_or(""));
  const int node = environment_number("SLURM_NODEID").value_or(-1);
  if (environment_number("SLURM_STEP_NUM_TASKS") != ranks || node < 0 || node >= std::ssize(tasks))
    return std::nullopt;
  return tasks[node];
}

// Sets defaults for Open MPI. Whatever the user has set, by variable or by --mca, takes precedence.
void tune_open_mpi(const std::optional<Launch>& launch) {
  // For a non-blocking all-reduce the default is a tree that moves the whole buffer at every level.
  ::setenv("OMPI_MCA_coll_libnbc_iallreduce_algorithm", "rabenseifner", 0);
  // The only window is in shared memory, and the other components print errors while they look for networks.
  ::setenv("OMPI_MCA_osc", "sm", 0);
  // On one host, probing the network libraries would only add to the start-up.
  if (launch ? launch->local_size != launch->size : environment_value("PMIX_RANK").has_value()) return;
  ::setenv("OMPI_MCA_pml", "ob1", 0);
  // Without a launcher, nothing would remove the file in /dev/shm.
  ::setenv("OMPI_MCA_btl", !launch ? "self" : kOpenMpiVersion < 5 ? "self,vader" : "self,sm", 0);
}

// Open MPI 5 finds its peers through PMIx alone, while other MPI libraries can also use PMI.
bool can_find_peers() {
  return environment_value("PMIX_RANK") || (kOpenMpiVersion < 5 && environment_value("PMI_FD"));
}

Error alone_in_mpi(const Launch& launch) {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::vector<std::string> words = split(split(text.data(), ",\n").at(0), " \t");
  return bad_input(
      "{} started this process as one of {}, but it is alone in MPI, so each would train by itself; "
      "it is built with {}, so use that one's mpirun, or srun --mpi={}",
      launch.launcher, launch.size, fmt::join(words, " "), kOpenMpiVersion > 0 ? "pmix" : "pmi2");
}

// Returns the files in /dev/shm through which Open MPI's ranks on this host send each other messages.
std::vector<fs::path> mapped_segments() {
  std::vector<fs::path> segments;
  for (const std::string& line : split(try_read_file("/proc/self/maps").value_or(""), "\n")) {
    if (const auto at = line.find("/dev/shm/");
        at != std::string::npos && line.find("_segment.", at) != std::string::npos)
      segments.emplace_back(line.substr(at));
  }
  return segments;
}

}  // namespace

std::optional<Launch> launch_from_environment() {
  for (const LauncherVariables& variables : kLaunchers) {
    if (const auto size = environment_number(variables.size)) {
      const auto local_size = environment_number(variables.local_size);
      return Launch{variables.launcher, environment_number(variables.rank).value_or(0), *size,
                    local_size ? local_size : tasks_on_this_node(*size)};
    }
  }
  return std::nullopt;
}

World::World(bool share_memory, const std::function<void()>& on_all_started) {
  const auto launch = launch_from_environment();
  const bool has_peers = launch && launch->size > 1;
  // Under Slurm, MPI_Init may abort rather than return alone.
  if (has_peers && environment_value("SLURM_STEP_NUM_TASKS") && !can_find_peers())
    throw alone_in_mpi(*launch);

  tune_open_mpi(launch);
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  if (provided < MPI_THREAD_SERIALIZED) throw bad_input("this MPI does not offer MPI_THREAD_SERIALIZED");
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
  if (has_peers && size_ == 1) throw alone_in_mpi(*launch);

  on_all_started();
  MPI_Comm local = MPI_COMM_NULL;
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &local);
  MPI_Comm_rank(local, &local_rank_);
  MPI_Comm_size(local, &local_size_);
  std::string why_not;
  window_ = HostWindow::open(local, share_memory, why_not);
  if (rank_ == 0 && !why_not.empty())
    log::warn("{}, so ranks exchange by messages, which is slower", why_not);
  MPI_Comm_free(&local);
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
}

World::~World() = default;

void World::leave() {
  if (window_) window_->close();
  // Open MPI leaves the removal of these files to mpirun, which may have been killed.
  const std::vector<fs::path> segments = mapped_segments();
  MPI_Finalize();
  for (const fs::path& segment : segments) ::unlink(segment.c_str());
}

}  // namespace lockstep
