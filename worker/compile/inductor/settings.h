#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "base/time.h"

namespace lockstep::inductor {

struct Settings {
  std::string python;
  std::filesystem::path cache;
  std::string gpu;  // its model, or empty
  int processes;    // that this rank may run at once
  Seconds timeout;  // for one block
  std::function<void()> while_waiting;
};

}  // namespace lockstep::inductor
