#pragma once

#include "base/files.h"
#include "worker/core/metrics.h"

namespace lockstep {

// Writes the examples as one grid, to `page` with the extension .png, and an HTML page that labels them.
void write_contact_sheet(const fs::path& page, const std::vector<Example>& examples);

}  // namespace lockstep
