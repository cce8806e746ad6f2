#pragma once

#include_next "loader/formats/formats.h"

namespace lockstep {

inline bool holds_idx(const fs::path& path) { return holds_idx(DataRequest{path}); }
inline bool holds_cifar(const fs::path& path) { return holds_cifar(DataRequest{path}); }
inline bool holds_arrays(const fs::path& path) { return holds_arrays(DataRequest{path}); }
inline bool holds_shards(const fs::path& path) { return holds_shards(DataRequest{path}); }
inline bool holds_list(const fs::path& path) { return holds_list(DataRequest{path}); }
inline bool holds_class_folders(const fs::path& path) { return holds_class_folders(DataRequest{path}); }

}  // namespace lockstep
