#pragma once

#include "base/files.h"

namespace lockstep {

// Makes the folder if need be. `is_part` is for a run within a larger job's folder. Not collective.
Descriptor lock_run_folder(const fs::path& folder, bool is_part = false);

}  // namespace lockstep
