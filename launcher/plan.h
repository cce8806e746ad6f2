#pragma once

#include <string>

#include "launcher/placement.h"
#include "launcher/process.h"
#include "proto/control.pb.h"

// These functions turn the options into the hosts and ranks of one start.
namespace lockstep {

// Returns the hosts that the options or the environment name, or else this host, in rank order.
Hosts requested_hosts(const LaunchOptions& options);

// Asks each host for its hardware. One that does not answer is an error, or with --min-np is left out.
Placement plan_placement(const Hosts& hosts, const LaunchOptions& options);

// Returns what --dry-run prints. Every host is assumed to have this host's hardware.
std::string describe_dry_run(const LaunchOptions& options);

}  // namespace lockstep
