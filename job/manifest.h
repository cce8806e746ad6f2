#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <tuple>

#include "proto/manifest.pb.h"

namespace lockstep {

// Only a checkpoint that leaves its frozen weights out needs format 2. The others are written in format 1.
constexpr int kCheckpointFormat = 2;

// Returns the name of a checkpoint's folder, such as "step-00000100".
std::string checkpoint_name(std::int64_t step);
// Returns the folders of a run's checkpoints, keyed by step.
std::map<std::int64_t, std::filesystem::path> checkpoints_in(const std::filesystem::path& run_folder);

// Returns "accuracy" for the criterion "accuracy, higher". The name is empty before the first evaluation.
std::string monitored_metric_name(const RunState& state);

// Returns a key that sorts the best member last. The higher score wins, and the lower loss breaks a tie.
std::tuple<bool, double, double> standing_of(const RunState::Member& member);

// Returns the text of manifest.json, sealed with its own checksum.
std::string seal_manifest(Manifest manifest);

// Throws bad input when the text is not as it was sealed. The format version is the caller's to check.
Manifest open_manifest(std::string_view text);

}  // namespace lockstep
