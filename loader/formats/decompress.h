#pragma once

#include "base/files.h"

namespace lockstep {

// Returns a decompressed copy, in `cache_folder`, of a gzip, bzip2, xz or zstd file. The copy is written once
// for each version of `file`, by one of the processes that ask for it.
fs::path decompressed(const fs::path& file, const fs::path& cache_folder);

}  // namespace lockstep
