#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/time.h"

namespace lockstep {

struct LaunchOptions {
  // mpirun's, which the placement needs to understand.
  std::optional<int> ranks;
  std::optional<int> ranks_per_host;
  std::string hostfile;
  std::string host_list;
  std::string map_by;
  int cores_per_rank = 0;
  std::string rankfile;
  std::string cpu_set;
  bool oversubscribe = false;
  bool binding_given = false;
  std::string working_folder;
  std::string ssh_agent;
  std::string ssh_arguments;

  // trainrun's own.
  std::string network_interface;
  std::optional<int> base_port;
  int max_restarts = 0;
  std::optional<int> min_ranks;
  Seconds backoff{1};
  Seconds grace{60};
  bool dry_run = false;
  bool json = false;
  bool detach = false;
  bool help = false;
  bool version = false;

  std::vector<std::string> for_mpirun;  // as they were typed
  std::vector<std::string> command;

  // Whether the hosts are those of a Slurm allocation, since none are named.
  bool uses_allocation() const;
  // By the program's name alone. A trainer of another name says what it is once it runs.
  bool names_a_trainer() const;
};

// mpirun's grammar: one dash or two, and the first word that is no option starts the command.
LaunchOptions parse_launch_options(const std::vector<std::string>& arguments);

std::string_view launcher_help();

}  // namespace lockstep
