#pragma once

#include <string>
#include <vector>

#include "launcher/hostfile.h"
#include "launcher/options.h"

// These functions query hosts through the same ssh or srun that mpirun will use.
namespace lockstep {

struct Reply {
  std::string failure;  // The failure is empty if the script ran and succeeded.
  std::string last_line;
};

// Runs a shell script on all hosts in parallel, with a deadline.
std::vector<Reply> run_on_hosts(const Hosts& hosts, const LaunchOptions& options, const std::string& script);

struct Hardware {
  int cores = 1;
  int sockets = 1;
  int gpus = 0;
  std::vector<std::string> interfaces;  // e.g. "eth0=10.0.0.1/24"
};

// Returns a script that prints a host's hardware for parse_hardware().
std::string hardware_script();
Hardware parse_hardware(const std::string& line);

}  // namespace lockstep
