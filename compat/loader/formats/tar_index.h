#pragma once

#include_next "loader/formats/tar_index.h"

namespace lockstep {

inline std::vector<TarSample> index_tar(const fs::path& shard, const fs::path& cache_folder) {
  TarIndex index = index_tar(shard, cache_folder, {});
  for (TarSample& sample : index.samples) sample.label = std::stoi(index.labels[sample.label]);
  return index.samples;
}

}  // namespace lockstep
