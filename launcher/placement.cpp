#include "launcher/placement.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"
#include "base/text.h"

namespace lockstep {
namespace {

using Counts = std::vector<int>;

int sum(const Counts& counts) { return std::accumulate(counts.begin(), counts.end(), 0); }

struct Mapping {
  bool round_robin = false;
  bool oversubscribe = false;
  std::optional<int> per_host;
  bool per_socket = false;  // If this is set, `per_host` counts the ranks on each socket.
};

Mapping mapping_of(const LaunchOptions& options) {
  const auto parts = split(to_lower(options.map_by), ":");
  Mapping mapping{!parts.empty() && parts[0] == "node",
                  options.oversubscribe || std::ranges::count(parts, "oversubscribe") > 0,
                  options.ranks_per_host};
  if (options.ranks_per_host && !parts.empty())
    throw bad_input("-N is a mapping of its own, and can't be combined with --map-by");
  if (parts.size() >= 3 && parts[0] == "ppr" &&
      (parts[2] == "node" || parts[2] == "socket" || parts[2] == "package")) {
    mapping.per_socket = parts[2] != "node";
    mapping.per_host = parse_number<int>(parts[1]).value_or(0);
    if (mapping.per_host < 1) throw bad_input("--map-by {}: expected a count of 1 or more", options.map_by);
  }
  return mapping;
}

// Slots fill in order, and what is left over is spread evenly.
std::vector<int> by_slot(const Counts& slots, int ranks) {
  const int hosts = static_cast<int>(slots.size());
  const int extra = std::max(0, ranks - sum(slots));
  std::vector<int> host_of_rank;
  for (int host = 0; host < hosts; ++host) {
    host_of_rank.insert(host_of_rank.end(), slots[host] + (extra / hosts) + (host < extra % hosts ? 1 : 0),
                        host);
  }
  host_of_rank.resize(ranks);
  return host_of_rank;
}

// Each host with a free slot takes an equal share until no rank is left; ranks are then numbered round-robin.
std::vector<int> by_node(const Counts& slots, int ranks) {
  const int hosts = static_cast<int>(slots.size());
  const bool ignore_slots = ranks > sum(slots);
  Counts taken(hosts);
  for (int left = ranks; left > 0;) {
    int open = 0;
    for (int host = 0; host < hosts; ++host) open += ignore_slots || taken[host] < slots[host] ? 1 : 0;
    const int share = std::max(1, left / open);
    for (int host = 0; host < hosts; ++host) {
      const int count = std::min({share, left, ignore_slots ? share : slots[host] - taken[host]});
      taken[host] += count;
      left -= count;
    }
  }
  std::vector<int> host_of_rank;
  for (int turn = 0; std::ssize(host_of_rank) < ranks; ++turn) {
    if (turn / hosts < taken[turn % hosts]) host_of_rank.push_back(turn % hosts);
  }
  return host_of_rank;
}

Counts slots_of(const std::vector<Machine>& machines, const LaunchOptions& options, const Mapping& mapping) {
  Counts slots;
  for (const auto& [host, hardware] : machines) {
    const bool shares_equally = options.ranks && !mapping.per_host && options.uses_allocation();
    const int all =
        host.slots.value_or(shares_equally ? equal_share(options.ranks.value_or(0), machines.size())
                                           : std::max(hardware.cores, hardware.gpus));
    std::optional<int> per_host = mapping.per_host;
    if (per_host && mapping.per_socket) *per_host *= hardware.sockets;
    if (per_host > all && !mapping.oversubscribe) {
      throw bad_input("{} has {} for {} per host; add slots, or pass --oversubscribe", host.name,
                      count_of(all, "slot"), count_of(per_host.value_or(0), "rank"));
    }
    const int usual = hardware.gpus > 0 ? std::min(all, hardware.gpus) : host.slots.value_or(1);
    slots.push_back(per_host.value_or(options.ranks ? all : usual));
  }
  return slots;
}

}  // namespace

int equal_share(int ranks, std::size_t hosts) { return static_cast<int>((ranks + hosts - 1) / hosts); }

bool Placement::is_on_one_host() const {
  return std::ranges::count(host_of_rank, host_of_rank.front()) == std::ssize(host_of_rank);
}

std::vector<std::string> Placement::host_names() const {
  std::vector<std::string> names;
  names.reserve(host_of_rank.size());
  for (const int host : host_of_rank) names.push_back(hosts[host].name);
  return names;
}

Placement place_ranks(const std::vector<Machine>& machines, const LaunchOptions& options, bool shrink) {
  const Mapping mapping = mapping_of(options);
  const Counts slots = slots_of(machines, options, mapping);
  int ranks = options.ranks.value_or(sum(slots));
  if (ranks > sum(slots) && (!mapping.oversubscribe || mapping.per_host)) {
    if (!shrink)
      throw bad_input(
          "-np {} needs more than the {} that the hosts offer; add slots, or pass --oversubscribe", ranks,
          count_of(sum(slots), "slot"));
    ranks = sum(slots);
  }

  Placement placement{.host_of_rank = mapping.round_robin ? by_node(slots, ranks) : by_slot(slots, ranks)};
  for (int index = 0; const Machine& machine : machines) {
    const auto count = std::ranges::count(placement.host_of_rank, index);
    if (machine.host.max_slots && count > *machine.host.max_slots) {
      throw bad_input("{} would get {} ranks, but its max_slots is {}", machine.host.name, count,
                      *machine.host.max_slots);
    }
    placement.hosts.push_back(machine.host);
    placement.hosts.back().slots = slots[index++];
  }
  placement.map_by =
      options.map_by.empty() || options.map_by.starts_with(':') ? "slot" + options.map_by : options.map_by;
  if (options.oversubscribe && to_lower(placement.map_by).find(":oversubscribe") == std::string::npos)
    placement.map_by += ":OVERSUBSCRIBE";
  if (!options.ranks && !mapping.per_host) {
    const bool gpus =
        std::ranges::any_of(machines, [](const Machine& machine) { return machine.hardware.gpus > 0; });
    placement.default_used = gpus ? "one per GPU" : "on CPUs, one per stated slot, or else one per host";
  }
  return placement;
}

}  // namespace lockstep
