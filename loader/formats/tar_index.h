#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace lockstep {

// A WebDataset sample consists of the neighbouring members whose names agree up to the first dot.
struct TarSample {
  std::int64_t offset;  // The offset and the size are those of the sample's image.
  std::int32_t size;
  std::int32_t label;  // index into TarIndex::labels
};

struct TarIndex {
  std::vector<TarSample> samples;
  std::vector<std::string> labels;
};

// Selects which of a sample's members are read. A field is what follows the first dot of a member's name.
struct TarFields {
  std::string image;        // If this is empty, the sample's only image is read.
  std::string label;        // This is a field or a .json key. If empty, .cls or else a usual key is read.
  bool unlabelled = false;  // If this is set, no label is read.
  std::string encoding;
};

// Indexes an uncompressed tar file. The index is cached in `cache_folder` if that can be written.
TarIndex index_tar(const fs::path& shard, const fs::path& cache_folder, const TarFields& fields);

// Returns the name of the member whose data starts at `offset`. It reads the headers again.
std::string tar_member_at(const fs::path& shard, std::int64_t offset);

}  // namespace lockstep
