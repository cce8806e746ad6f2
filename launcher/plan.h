#pragma once

#include <string>

#include "launcher/placement.h"
#include "launcher/process.h"
#include "proto/control.pb.h"

// From the options to the hosts and ranks of one start.
namespace lockstep {

// The hosts that the options or the environment name, or else this one, in the order of their ranks.
Hosts requested_hosts(const LaunchOptions& options);

// Asks each host for its hardware. One that does not answer is an error, or with --min-np is left out.
Placement plan_placement(const Hosts& hosts, const LaunchOptions& options);

// What --dry-run prints. Every host is taken to have this one's hardware.
std::string describe_dry_run(const LaunchOptions& options);

}  // namespace lockstep
