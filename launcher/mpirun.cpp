#include "launcher/mpirun.h"

#include <unistd.h>

#include <algorithm>
#include <regex>

#include "base/error.h"
#include "base/text.h"
#include "job/events.h"
#include "job/handle.h"
#include "proto/command_line.h"

namespace lockstep {
namespace {

constexpr Seconds kVersionPatience{30};

struct OpenMpi {
  std::string mpirun;  // A full path makes mpirun look for its daemon there on the other hosts.
  bool has_prrte;      // PRRTE is version 5's runtime, whose settings have other names than ORTE's.
};

OpenMpi find_open_mpi() {
  constexpr std::string_view kDriven =
      "trainrun drives the mpirun of Open MPI 4.1 or 5; with another MPI, start trainer with its own mpiexec "
      "or with srun";
  const std::string mpirun = find_program("mpirun");
  if (mpirun.empty()) throw bad_input("there is no mpirun on PATH: {}", kDriven);
  const std::string about = run_briefly({mpirun, "--version"}, kVersionPatience).output;
  std::smatch found;
  std::regex_search(about, found, std::regex(R"(\((Open MPI|OpenRTE)\) (\d+)\.(\d+))"));
  const std::pair number(parse_number<int>(found.str(2)).value_or(0),
                         parse_number<int>(found.str(3)).value_or(0));
  if (number < std::pair(4, 1))
    throw bad_input("{} is '{}': {}", mpirun, about.substr(0, about.find('\n')), kDriven);
  return {mpirun, number.first >= 5};
}

// The result is cached, since asking mpirun takes time that a restart should not pay again.
const OpenMpi& open_mpi() {
  static const OpenMpi found = find_open_mpi();
  return found;
}

// A hostfile can't hold a user name with a dot, so such a name is passed to ssh, for all hosts.
std::string ssh_arguments_for(const Hosts& hosts, const LaunchOptions& options) {
  const auto dotted = std::ranges::find_if(hosts, [](const Host& host) {
    return host.user.find('.') != std::string::npos && !is_local(host.name);
  });
  if (dotted == hosts.end()) return options.ssh_arguments;
  for (const Host& host : hosts) {
    if (host.user == dotted->user || is_local(host.name)) continue;
    throw bad_input(
        "mpirun can log in as '{}' only if that is every host's user, and {} has another; set each "
        "host's User in ~/.ssh/config",
        dotted->user, host.name);
  }
  return std::string(trim(fmt::format("{} -l {}", options.ssh_arguments, dotted->user)));
}

class CommandBuilder {
 public:
  CommandBuilder(OpenMpi mpi, const LaunchOptions& options, const Placement& placement)
      : mpi_(std::move(mpi)), options_(options), placement_(placement) {}

  Command build(const std::string& hostfile) && {
    add({mpi_.mpirun, "-np", std::to_string(placement_.host_of_rank.size()), "--hostfile", hostfile});
    map_and_bind();
    reach_hosts();
    tell_ranks();
    add(options_.for_mpirun);
    if (options_.names_python() && placement_.host_of_rank.size() > 1)
      add({std::filesystem::read_symlink("/proc/self/exe"), std::string(kGuardFlag)});
    add({program_path(options_)});
    add({options_.command.begin() + 1, options_.command.end()});
    return std::move(command_);
  }

 private:
  void add(const Command& words) { command_.insert(command_.end(), words.begin(), words.end()); }
  void send(std::string_view name, std::string_view value) { add({"-x", fmt::format("{}={}", name, value)}); }
  void set(const char* in_prrte, const char* in_orte, const std::string& value) {
    if (!value.empty())
      add({mpi_.has_prrte ? "--prtemca" : "--mca", mpi_.has_prrte ? in_prrte : in_orte, value});
  }

  void map_and_bind() {
    std::string mapping = placement_.map_by;
    if (options_.cores_per_rank > 0) mapping += fmt::format(":PE={}", options_.cores_per_rank);
    const std::string modifiers = mapping.substr(std::min(mapping.find(':'), mapping.size()));
    if (mpi_.has_prrte) {
      if (!options_.rankfile.empty()) mapping = "rankfile:FILE=" + options_.rankfile + modifiers;
      if (!options_.cpu_set.empty()) mapping = "pe-list=" + options_.cpu_set + modifiers;
      add({"--map-by", mapping});
    } else if (options_.rankfile.empty() && options_.cpu_set.empty()) {
      add({"--map-by", mapping});
    } else {
      add(options_.cpu_set.empty() ? Command{"--rankfile", options_.rankfile}
                                   : Command{"--cpu-set", options_.cpu_set});
      if (options_.cores_per_rank > 0) add({"--cpus-per-proc", std::to_string(options_.cores_per_rank)});
      if (options_.oversubscribe) add({"--oversubscribe"});
    }
    // Unless the user binds them, workers bind themselves, since each knows which cores are near its GPU.
    const bool user_binds = options_.binding_given || !options_.cpu_set.empty() ||
                            !options_.rankfile.empty() ||
                            to_lower(":" + mapping).find(":pe") != std::string::npos;
    if (!user_binds) add({"--bind-to", "none"});
    send(kBindingVariable, user_binds ? "keep" : "share");
  }

  void reach_hosts() {
    // Without full host names, mpirun would take w.1.test and w.2.test for one host.
    set("prte_keep_fqdn_hostnames", "orte_keep_fqdn_hostnames", "1");
    set("plm_ssh_agent", "plm_rsh_agent", options_.ssh_agent);
    set("plm_ssh_args", "plm_rsh_args", ssh_arguments_for(placement_.hosts, options_));
    const std::string& interface = options_.network_interface;
    if (interface.empty()) return;
    send(kInterfaceVariable, interface);
    send("NCCL_SOCKET_IFNAME", "=" + interface);
    add({"--mca", "btl_tcp_if_include", interface});
    // mpirun aborts if its own traffic is restricted to loopback.
    if (interface != "lo") set("prte_if_include", "oob_tcp_if_include", interface);
  }

  void tell_ranks() {
    send(kEventsVariable, "1");
    for (const char* name : {kOwnerVariable, kCallerVariable}) {
      if (environment_value(name)) add({"-x", name});
    }
    // Where Open MPI links UCX, loading it spins for 0.4 s to patch mmap. One host has no use for that.
    if (placement_.is_on_one_host() && !environment_value("UCX_MEM_EVENTS")) send("UCX_MEM_EVENTS", "no");
    if (options_.base_port) send(kBasePortVariable, std::to_string(*options_.base_port));
    for (char* const* entry = environ; *entry != nullptr; ++entry) {
      const std::string name = split(*entry, "=").front();
      if (name.starts_with("NCCL_") && (name != "NCCL_SOCKET_IFNAME" || options_.network_interface.empty()))
        add({"-x", name});
    }
  }

  OpenMpi mpi_;
  const LaunchOptions& options_;
  const Placement& placement_;
  Command command_;
};

}  // namespace

Command mpirun_command(const LaunchOptions& options, const Placement& placement,
                       const std::string& hostfile) {
  return CommandBuilder(open_mpi(), options, placement).build(hostfile);
}

Hosts in_mpiruns_order(Hosts hosts) {
  const auto local = std::ranges::find_if(hosts, is_local, &Host::name);
  if (local != hosts.begin() && local != hosts.end() && !open_mpi().has_prrte)
    std::rotate(hosts.begin(), local, local + 1);
  return hosts;
}

std::string program_path(const LaunchOptions& options) {
  const std::string& program = options.command.front();
  const std::string found =
      (options.names_a_trainer() || options.names_python()) && program.find('/') == std::string::npos
          ? find_program(program)
          : "";
  return found.empty() ? program : found;
}

}  // namespace lockstep
