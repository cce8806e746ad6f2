#pragma once

#include <string>
#include <vector>

namespace lockstep {

struct Interface {
  std::string name;
  std::string address;  // IPv4
  bool loopback;
};

// Returns the IPv4 interfaces that are up.
std::vector<Interface> network_interfaces();

// Returns a list such as "eth0 10.0.0.1, docker0 172.17.0.1", without loopback.
std::string describe_interfaces();

std::string host_name();

}  // namespace lockstep
