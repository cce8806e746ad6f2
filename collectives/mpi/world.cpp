#include "collectives/mpi/world.h"

#include <mpi.h>

#include <array>
#include <cstdlib>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "collectives/mpi/host_window.h"

namespace lockstep {
namespace {

struct LauncherVariables {
  std::string_view launcher;
  const char* rank;
  const char* size;
};

// Innermost first: mpirun inside a Slurm job leaves both sets.
constexpr std::array kLaunchers{
    LauncherVariables{"mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    LauncherVariables{"torchrun", "RANK", "WORLD_SIZE"},
    LauncherVariables{"srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
    LauncherVariables{"a PMI launcher", "PMI_RANK", "PMI_SIZE"},
};

std::optional<int> environment_number(const char* name) {
  return parse_number<int>(environment_value(name).value_or(""));
}

// Defaults only: whatever the user set, by variable or by --mca, stands.
void tune_open_mpi() {
  // For a non-blocking all-reduce the default is a tree that moves the whole buffer at every level.
  ::setenv("OMPI_MCA_coll_libnbc_iallreduce_algorithm", "rabenseifner", 0);
  // The only window is in shared memory, and the other components print errors while they look for networks.
  ::setenv("OMPI_MCA_osc", "sm", 0);
  // On one host, probing the network libraries would only add to the start-up.
  if (environment_number("OMPI_COMM_WORLD_SIZE") == environment_number("OMPI_COMM_WORLD_LOCAL_SIZE") &&
      (environment_value("OMPI_COMM_WORLD_SIZE") || !environment_value("PMIX_RANK"))) {
    ::setenv("OMPI_MCA_pml", "ob1", 0);
    ::setenv("OMPI_MCA_btl", "self,sm", 0);
  }
}

}  // namespace

std::optional<Launch> launch_from_environment() {
  for (const LauncherVariables& variables : kLaunchers) {
    if (const auto size = environment_number(variables.size)) {
      return Launch{variables.launcher, environment_number(variables.rank).value_or(0), *size};
    }
  }
  return std::nullopt;
}

World::World(bool share_memory, const std::function<void()>& on_all_started) {
  const auto launch = launch_from_environment();
  const auto refuse_to_be_alone = [&] {
    if (!launch || launch->size <= 1) return;
    throw bad_input(
        "{} started this process as one of {}, but it is alone in MPI, so each would train by itself; "
        "use this Open MPI's mpirun, or srun --mpi=pmix",
        launch->launcher, launch->size);
  };
  // Open MPI finds its peers through PMIx alone. Under Slurm without it, MPI_Init may abort rather than
  // return.
  if (!environment_value("PMIX_RANK") && launch && launch->launcher == "srun") refuse_to_be_alone();

  tune_open_mpi();
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  if (provided < MPI_THREAD_SERIALIZED) throw bad_input("this MPI does not offer MPI_THREAD_SERIALIZED");
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  MPI_Comm_size(MPI_COMM_WORLD, &size_);
  if (size_ == 1) refuse_to_be_alone();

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
  MPI_Finalize();
}

}  // namespace lockstep
