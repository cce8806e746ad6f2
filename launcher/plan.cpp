#include "launcher/plan.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/network.h"
#include "base/text.h"
#include "job/handle.h"
#include "launcher/mpirun.h"
#include "launcher/slurm.h"
#include "proto/json.h"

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

// Open MPI tries an address that two hosts share, reaches itself, and hangs or aborts without naming it.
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

Hosts listed_hosts(const LaunchOptions& options) {
  if (!options.hostfile.empty()) {
    const Hosts all = parse_hostfile(read_text_file(options.hostfile), options.hostfile);
    return options.host_list.empty()
               ? all
               : picked_from(all, parse_host_list(options.host_list, "-H", std::nullopt), options.hostfile);
  }
  if (!options.host_list.empty()) return parse_host_list(options.host_list, "-H", 1);
  if (!options.rankfile.empty()) return parse_rankfile(read_text_file(options.rankfile), options.rankfile);
  const auto list = environment_value("MULTI_HLS_IPS");
  if (!list) return options.uses_allocation() ? allocated_hosts() : Hosts{{host_name()}};
  Hosts hosts = parse_host_list(*list, "MULTI_HLS_IPS", std::nullopt);
  for (Host& host : hosts) {  // By MULTI_HLS_IPS's convention, each host takes an equal share.
    if (options.ranks && !host.slots) host.slots = equal_share(*options.ranks, hosts.size());
  }
  return hosts;
}

}  // namespace

Hosts requested_hosts(const LaunchOptions& options) { return in_mpiruns_order(listed_hosts(options)); }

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
    rank.set_address(fmt::format("{}:{}", placement.is_on_one_host() ? "127.0.0.1" : rank.host(),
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
