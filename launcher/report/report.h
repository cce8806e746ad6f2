#pragma once

#include "base/files.h"

namespace lockstep {

// One HTML page about the run in `folder`. It has no script, and loads nothing.
std::string report_page(const fs::path& folder);

}  // namespace lockstep
