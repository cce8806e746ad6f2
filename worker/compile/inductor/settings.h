#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "base/time.h"

namespace lockstep::inductor {

struct Settings {
  std::string python;
  std::filesystem::path cache;
  std::string gpu;  // GPU model, or empty without a GPU
  int processes;    // This rank may run this many compilers at once.
  Seconds timeout;  // The timeout applies to each block.
  std::function<void()> while_waiting;
};

}  // namespace lockstep::inductor
