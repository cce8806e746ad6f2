#pragma once

#include <sys/types.h>

#include <optional>

#include "base/files.h"
#include "launcher/options.h"

namespace lockstep {

// Supervises the job in the background. Returns 0 once the job is up, or its exit code if it ends first.
int detach(const LaunchOptions& options);

struct Daemon {
  std::optional<pid_t> pid;  // The pid is known only if the daemon runs on this host.
};
// Returns the detached trainrun of that run folder, if there is one.
std::optional<Daemon> daemon_of(const fs::path& run_folder);

}  // namespace lockstep
