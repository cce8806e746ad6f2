#pragma once

#include "proto/run_folder.h"
#include_next "worker/checkpoint/exports.h"

namespace lockstep {

using Companions = Assets;

inline void copy_companions(const fs::path& from, const fs::path& to) { copy_assets(from, to); }
inline fs::path export_folder(const fs::path& run_folder) { return RunFolder{run_folder}.latest_export(); }
inline fs::path best_export_folder(const fs::path& run_folder) { return RunFolder{run_folder}.best_export(); }

}  // namespace lockstep
