#pragma once

#include <sys/types.h>

#include <optional>

#include "base/files.h"
#include "launcher/options.h"

namespace lockstep {

// Supervises the job from the background. Returns once it is up, or with its exit code if it ends first.
int detach(const LaunchOptions& options);

// The background supervisor of a run folder, if one is running on this host.
std::optional<pid_t> daemon_of(const fs::path& run_folder);

}  // namespace lockstep
