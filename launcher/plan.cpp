#include "launcher/plan.h"

#include <unistd.h>

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/network.h"
#include "base/text.h"
#include "proto/job.h"
#include "proto/json.h"
#include "proto/launcher_events.h"

namespace lockstep {
namespace {

bool wants_cpu(const Command& command) {
  const Command words{"--device", "cpu"};
  return std::ranges::count(command, "--device=cpu") > 0 || !std::ranges::search(command, words).empty();
}

Machine machine_of(const Host& host, const Reply& reply, const LaunchOptions& options) {
  Machine machine{host, parse_hardware(reply.last_line)};
  if (wants_cpu(options.command)) machine.hardware.gpus = 0;
  return machine;
}

// As in mpirun, -H beside a hostfile picks some of its hosts.
Hosts picked_from(const Hosts& all, const Hosts& wanted, const std::string& hostfile) {
  Hosts picked;
  for (const Host& host : wanted) {
    const auto found = std::ranges::find(all, host.name, &Host::name);
    if (found == all.end()) throw bad_input("-H names {}, which is not in {}", host.name, hostfile);
    picked.push_back(*found);
    if (host.slots) picked.back().slots = host.slots;
  }
  return picked;
}

// Open MPI tries such an address, reaches its own host, and then hangs or aborts without naming it.
void warn_of_shared_addresses(const std::vector<Machine>& machines) {
  std::map<std::string, std::string> owners;
  for (const auto& [host, hardware] : machines) {
    for (const std::string& interface : hardware.interfaces) {
      const auto [owner, added] = owners.try_emplace(interface, host.name);
      if (added) continue;
      log::warn(
          "{} and {} both have the interface {}; if MPI can't connect, name the right one with "
          "--network-interface",
          owner->second, host.name, interface);
      return;
    }
  }
}

bool on_one_host(const Placement& placement) {
  return std::ranges::count(placement.host_of_rank, placement.host_of_rank.front()) ==
         std::ssize(placement.host_of_rank);
}

}  // namespace

Hosts requested_hosts(const LaunchOptions& options) {
  if (!options.hostfile.empty()) {
    const Hosts all = parse_hostfile(read_text_file(options.hostfile), options.hostfile);
    return options.host_list.empty()
               ? all
               : picked_from(all, parse_host_list(options.host_list, "-H", std::nullopt), options.hostfile);
  }
  if (!options.host_list.empty()) return parse_host_list(options.host_list, "-H", 1);
  const auto list = environment_value("MULTI_HLS_IPS");
  if (!list) return {{host_name()}};
  Hosts hosts = parse_host_list(*list, "MULTI_HLS_IPS", std::nullopt);
  const int count = static_cast<int>(hosts.size());
  for (Host& host : hosts) {  // its convention is an equal share each
    if (options.ranks && !host.slots) host.slots = (*options.ranks + count - 1) / count;
  }
  return hosts;
}

Placement plan_placement(const Hosts& hosts, const LaunchOptions& options) {
  const auto replies = run_on_hosts(hosts, options, hardware_script());
  std::vector<Machine> machines;
  for (std::size_t i = 0; i < hosts.size(); ++i) {
    if (replies[i].failure.empty()) {
      machines.push_back(machine_of(hosts[i], replies[i], options));
      continue;
    }
    const std::string problem = fmt::format("host {} is unreachable: {}", hosts[i].name, replies[i].failure);
    if (!options.min_ranks) throw Error(ExitCode::kRankLost, problem);
    log::warn("{}; going on without it", problem);
  }
  if (options.network_interface.empty()) warn_of_shared_addresses(machines);
  Placement placement =
      machines.empty() ? Placement() : place_ranks(machines, options, options.min_ranks.has_value());
  if (std::ssize(placement.host_of_rank) < options.min_ranks.value_or(1)) {
    throw Error(ExitCode::kRankLost, fmt::format("the hosts have room for {}, fewer than --min-np",
                                                 count_of(std::ssize(placement.host_of_rank), "rank")));
  }
  return placement;
}

std::string program_path(const LaunchOptions& options) {
  const std::string& program = options.command.front();
  const std::string found =
      options.names_a_trainer() && program.find('/') == std::string::npos ? find_program(program) : "";
  return found.empty() ? program : found;
}

Command mpirun_command(const LaunchOptions& options, const Placement& placement,
                       const std::string& hostfile) {
  // By its full path, which tells it to look for its daemon in the same place on the other hosts.
  const std::string mpirun = find_program("mpirun");
  if (mpirun.empty()) throw bad_input("there is no mpirun on PATH; trainrun needs Open MPI 5");
  Command command{mpirun,          "-np",    std::to_string(placement.host_of_rank.size()),
                  "--hostfile",    hostfile, "--map-by",
                  placement.map_by};
  const auto add = [&](const Command& words) { command.insert(command.end(), words.begin(), words.end()); };
  const auto send = [&](const char* name, const std::string& value) {
    add({"-x", fmt::format("{}={}", name, value)});
  };

  // Otherwise w.1.test and w.2.test would be one host.
  add({"--prtemca", "prte_keep_fqdn_hostnames", "1"});
  // A worker knows its GPU, and so which cores are near it.
  const bool user_binds = options.binding_given || to_lower(options.map_by).find(":pe") != std::string::npos;
  if (!user_binds) add({"--bind-to", "none"});
  send(kEventsVariable, "1");
  send(kBindingVariable, user_binds ? "keep" : "share");
  // Where Open MPI links UCX, loading it spins for 0.4 s to patch mmap. One host has no use for that.
  if (on_one_host(placement) && !environment_value("UCX_MEM_EVENTS")) send("UCX_MEM_EVENTS", "no");
  if (options.base_port) send(kBasePortVariable, std::to_string(*options.base_port));
  if (!options.network_interface.empty()) {
    send(kInterfaceVariable, options.network_interface);
    send("NCCL_SOCKET_IFNAME", "=" + options.network_interface);
    add({"--mca", "btl_tcp_if_include", options.network_interface});
    // Restricting its own traffic to loopback makes mpirun abort.
    if (options.network_interface != "lo") add({"--prtemca", "prte_if_include", options.network_interface});
  }
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string name = split(*entry, "=").front();
    if (name.starts_with("NCCL_") && (name != "NCCL_SOCKET_IFNAME" || options.network_interface.empty()))
      add({"-x", name});
  }
  add(options.for_mpirun);
  add({program_path(options)});
  command.insert(command.end(), options.command.begin() + 1, options.command.end());
  return command;
}

std::string describe_dry_run(const LaunchOptions& options) {
  const Reply here = run_on_hosts({{"localhost"}}, options, hardware_script()).front();
  std::vector<Machine> machines;
  for (const Host& host : requested_hosts(options)) machines.push_back(machine_of(host, here, options));
  const Placement placement = place_ranks(machines, options, options.min_ranks.has_value());

  Cluster cluster;
  std::string text =
      fmt::format("{:>4}  {:<24}{:>10}  {:<30}{}\n", "rank", "host", "local rank", "address", "device");
  std::vector<int> placed(machines.size());
  for (const int index : placement.host_of_rank) {
    Cluster::Rank& rank = *cluster.add_ranks();
    rank.set_rank(cluster.ranks_size() - 1);
    rank.set_host(placement.hosts[index].name);
    rank.set_local_rank(placed[index]++);
    rank.set_address(fmt::format("{}:{}", on_one_host(placement) ? "127.0.0.1" : rank.host(),
                                 options.base_port.value_or(kDefaultBasePort) + rank.local_rank()));
    rank.set_device(machines[index].hardware.gpus > 0 ? fmt::format("cuda:{}", rank.local_rank()) : "cpu");
    text += fmt::format("{:>4}  {:<24}{:>10}  {:<30}{}\n", rank.rank(), rank.host(), rank.local_rank(),
                        rank.address(), rank.device());
  }
  const Command command = mpirun_command(options, placement, "HOSTFILE");
  if (options.json) {
    nlohmann::ordered_json json = parse_json(to_json(cluster), "the placement");
    json["command"] = command;
    json["hostfile"] = to_hostfile(placement.hosts);
    return dump_json(json, 2) + "\n";
  }
  if (!placement.default_used.empty())
    text += fmt::format("\nNo -np: {}, taking each host to be like this one.\n", placement.default_used);
  return fmt::format("{}\n{}\n\nwhere HOSTFILE holds:\n{}", text, shell_quoted(command),
                     to_hostfile(placement.hosts));
}

}  // namespace lockstep
