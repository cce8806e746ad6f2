#pragma once

#include_next "worker/checkpoint/exports.h"

namespace lockstep {

using Companions = Assets;

inline void copy_companions(const fs::path& from, const fs::path& to) { copy_assets(from, to); }

}  // namespace lockstep
