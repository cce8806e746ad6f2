#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

struct Host {
  std::string name;
  std::optional<int> slots;  // when empty, as many as it has cores
  std::optional<int> max_slots;
  std::string user;
  std::optional<int> port;

  bool operator==(const Host&) const = default;
};
using Hosts = std::vector<Host>;

// Open MPI's grammar, and also "host:4". Errors name `source` and the line.
Hosts parse_hostfile(std::string_view text, std::string_view source);

// "a,b:4,c:*". A bare name has `slots_of_bare` slots, and repeats add up.
Hosts parse_host_list(std::string_view list, std::string_view source, std::optional<int> slots_of_bare);

// The hosts of "rank 0=a slot=0-3" and so on, with a slot for each rank.
Hosts parse_rankfile(std::string_view text, std::string_view source);

// In the narrow form that mpirun reads, which has no room for a user's name with a dot in it.
std::string to_hostfile(const Hosts& hosts);

// Whether `name` is this machine, by name or by address. Asks no name server.
bool is_local(std::string_view name);

}  // namespace lockstep
