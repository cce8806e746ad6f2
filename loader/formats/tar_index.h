#pragma once

#include <string>
#include <vector>

#include "base/files.h"

namespace lockstep {

// A WebDataset sample: the neighbouring members whose names agree up to the first dot.
struct TarSample {
  std::int64_t offset;  // of its image
  std::int32_t size;
  std::int32_t label;  // its place in the index's labels
};

struct TarIndex {
  std::vector<TarSample> samples;
  std::vector<std::string> labels;
};

// Which of a sample's members are read. A field is what follows the first dot of a member's name.
struct TarFields {
  std::string image;        // if empty, its one image
  std::string label;        // a field, or a key of its .json; if empty, its .cls, or else a usual key
  bool unlabelled = false;  // no label is read
};

// Of an uncompressed tar file. The index is kept in `cache_folder` if that can be written.
TarIndex index_tar(const fs::path& shard, const fs::path& cache_folder, const TarFields& fields);

// The name of the member whose data starts at `offset`. Reads the headers again.
std::string tar_member_at(const fs::path& shard, std::int64_t offset);

}  // namespace lockstep
