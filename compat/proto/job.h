#pragma once

#include_next "proto/job.h"
#include "proto/run_folder.h"

namespace lockstep {

constexpr std::string_view kLostRankMarker = "; last collective: ";
constexpr std::string_view kClusterFile = "cluster.json";
constexpr std::string_view kTokenFile = "control.token";

inline fs::path start_file(const fs::path& run_folder, int number) {
  return RunFolder{run_folder}.start(number);
}

}  // namespace lockstep
