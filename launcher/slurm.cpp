#include "launcher/slurm.h"

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "base/slurm.h"
#include "base/text.h"

namespace lockstep {
namespace {

constexpr Seconds kScontrolPatience{15};

Hosts nodes_in(const char* variable) {
  const std::string list = environment_value(variable).value_or("");
  std::string names = list;
  if (list.find('[') != std::string::npos) {  // A container may have the variables but no scontrol.
    const Outcome outcome = run_briefly({"scontrol", "show", "hostnames", list}, kScontrolPatience);
    if (outcome.exit_code != 0) throw bad_input("scontrol can't list the nodes {}; give a --hostfile", list);
    names = outcome.output;
    std::ranges::replace(names, '\n', ',');
  }
  return parse_host_list(names, variable, std::nullopt);
}

}  // namespace

bool in_allocation() { return environment_value("SLURM_JOB_ID") && environment_value("SLURM_JOB_NODELIST"); }

Hosts allocated_hosts() {
  // An interactive shell stands for the whole job. Any other step has only its share of the allocation.
  const auto tasks_of_step = environment_value("SLURM_STEP_NUM_TASKS");
  const bool in_step = tasks_of_step && !environment_value("SLURM_PTY_PORT");
  if (in_step && tasks_of_step != "1") {
    throw bad_input(
        "srun has started {} copies of trainrun, each of which would run the whole job; call trainrun "
        "without srun, or srun --mpi=pmix trainer",
        *tasks_of_step);
  }
  Hosts hosts = nodes_in(in_step ? "SLURM_STEP_NODELIST" : "SLURM_JOB_NODELIST");
  if (environment_value("SLURM_GPUS_PER_TASK") && (hosts.size() > 1 || !is_local(hosts.front().name))) {
    throw bad_input(
        "with --gpus-per-task, mpirun's daemon on a node would get one task's GPUs; ask Slurm for "
        "--gpus-per-node, or use srun --mpi=pmix trainer");
  }

  // Jobs for torchrun ask for whole nodes as one task per node. By default, Slurm counts a task for each CPU.
  const std::vector<int> tasks = counts_by_node(environment_value("SLURM_TASKS_PER_NODE").value_or(""));
  const bool stated = environment_value("SLURM_NTASKS") || environment_value("SLURM_NTASKS_PER_NODE");
  if (stated && tasks.size() == hosts.size() && std::ranges::max(tasks) > 1) {
    for (std::size_t node = 0; node < hosts.size(); ++node) hosts[node].slots = tasks[node];
  }
  return hosts;
}

void prepare_allocation_for_mpirun() {
  // Without this, mpirun's srun would wait for the step that trainrun runs in, or for the last start's.
  ::setenv("SLURM_OVERLAP", "1", /*overwrite=*/0);
  // mpirun would cap the hostfile's slots at Slurm's task counts.
  ::setenv("SLURM_TASKS_PER_NODE", fmt::format("65535(x{})", nodes_in("SLURM_JOB_NODELIST").size()).c_str(),
           /*overwrite=*/1);
}

Command srun_on(const Host& host) {
  return {"srun",       "--overlap",           "--quiet",
          "--mpi=none", "--input=none",        "--nodes=1",
          "--ntasks=1", "--ntasks-per-node=1", "--nodelist=" + host.name};
}

}  // namespace lockstep
