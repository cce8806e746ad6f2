#pragma once

#include "base/files.h"

namespace lockstep {

// A file in `cache_folder` with what a gzip, bzip2, xz or zstd file holds. It is written once for each
// version of `file`, by one of the processes that ask for it.
fs::path decompressed(const fs::path& file, const fs::path& cache_folder);

}  // namespace lockstep
