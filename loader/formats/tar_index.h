#pragma once

#include <vector>

#include "base/files.h"

namespace lockstep {

// A WebDataset sample: the neighbouring members whose names agree up to the first dot.
struct TarSample {
  std::int64_t offset;  // of its image
  std::int32_t size;
  std::int32_t label;
};

// The samples of an uncompressed tar file, in order. The index is kept in `cache_folder` if that can be
// written.
std::vector<TarSample> index_tar(const fs::path& shard, const fs::path& cache_folder);

// The name of the member whose data starts at `offset`. Reads the headers again.
std::string tar_member_at(const fs::path& shard, std::int64_t offset);

}  // namespace lockstep
