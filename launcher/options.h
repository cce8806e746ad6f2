#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/time.h"

namespace lockstep {

struct LaunchOptions {
  // These options are mpirun's, but the placement depends on them.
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

  // These options belong to trainrun itself.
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

  std::vector<std::string> for_mpirun;  // These options pass through to mpirun as they were typed.
  std::vector<std::string> command;

  // Returns whether the hosts come from a Slurm allocation, which applies only if none are named.
  bool uses_allocation() const;
  // Judges by the program's name alone. A trainer with another name identifies itself once it runs.
  bool names_a_trainer() const;
  bool names_python() const;
};

// Follows mpirun's grammar: options take one dash or two, and the first other word starts the command.
LaunchOptions parse_launch_options(const std::vector<std::string>& arguments);

std::string_view launcher_help();

}  // namespace lockstep
