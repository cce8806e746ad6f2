#pragma once

#include "base/files.h"

namespace lockstep {

// Returns one HTML page about the run in `folder`. The page has no script, and loads nothing.
std::string report_page(const fs::path& folder);

}  // namespace lockstep
