#pragma once

#include <string>
#include <vector>

#include "launcher/hostfile.h"
#include "launcher/options.h"

// Asks hosts things, through the same ssh or srun that mpirun will use.
namespace lockstep {

struct Reply {
  std::string failure;  // empty if the script ran and succeeded
  std::string last_line;
};

// Runs a shell script on all hosts side by side, with a deadline.
std::vector<Reply> run_on_hosts(const Hosts& hosts, const LaunchOptions& options, const std::string& script);

struct Hardware {
  int cores = 1;
  int sockets = 1;
  int gpus = 0;
  std::vector<std::string> interfaces;  // "eth0=10.0.0.1/24"
};

// Prints a host's hardware for parse_hardware().
std::string hardware_script();
Hardware parse_hardware(const std::string& line);

}  // namespace lockstep
