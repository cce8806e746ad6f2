#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

struct Host {
  std::string name;
  std::optional<int> slots;  // Without a count, the host has one slot for each core.
  std::optional<int> max_slots;
  std::string user;
  std::optional<int> port;

  bool operator==(const Host&) const = default;
};
using Hosts = std::vector<Host>;

// Parses Open MPI's hostfile grammar, and also "host:4". Errors name `source` and the line.
Hosts parse_hostfile(std::string_view text, std::string_view source);

// Parses a list such as "a,b:4,c:*". A bare name has `slots_of_bare` slots, and repeats add up.
Hosts parse_host_list(std::string_view list, std::string_view source, std::optional<int> slots_of_bare);

// Returns the hosts of lines such as "rank 0=a slot=0-3", with a slot for each rank.
Hosts parse_rankfile(std::string_view text, std::string_view source);

// Formats the hosts in the narrow grammar that mpirun reads, which can't hold a user name with a dot.
std::string to_hostfile(const Hosts& hosts);

// Returns whether `name` is this machine, by name or by address. It makes no DNS query.
bool is_local(std::string_view name);

}  // namespace lockstep
