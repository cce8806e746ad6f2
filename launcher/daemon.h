#pragma once

#include <sys/types.h>

#include <optional>

#include "base/files.h"
#include "launcher/options.h"

namespace lockstep {

// Supervises the job from the background. Returns once it is up, or with its exit code if it ends first.
int detach(const LaunchOptions& options);

struct Daemon {
  std::optional<pid_t> pid;  // if it runs on this host
};
// The detached trainrun of that run folder, if there is one.
std::optional<Daemon> daemon_of(const fs::path& run_folder);

}  // namespace lockstep
