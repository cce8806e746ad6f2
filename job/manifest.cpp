#include "job/manifest.h"

#include <cmath>

#include "base/checksum.h"
#include "base/error.h"
#include "base/files.h"
#include "base/text.h"
#include "job/migrations.h"
#include "job/run_folder.h"
#include "proto/json.h"

namespace lockstep {
namespace {

constexpr std::string_view kBlankChecksum = "0000000000000000";
constexpr std::string_view kPrefix = "step-";

}  // namespace

std::string checkpoint_name(std::int64_t step) { return fmt::format("{}{:08}", kPrefix, step); }

std::map<std::int64_t, fs::path> checkpoints_in(const fs::path& run_folder) {
  std::map<std::int64_t, fs::path> folders;
  const fs::path parent = RunFolder{run_folder}.checkpoints();
  if (!fs::exists(parent)) return folders;
  for (const fs::directory_entry& entry : fs::directory_iterator(parent)) {
    const std::string name = entry.path().filename().string();
    if (!name.starts_with(kPrefix)) continue;
    if (const auto step = parse_number<std::int64_t>(name.substr(kPrefix.size())))
      folders[*step] = entry.path();
  }
  return folders;
}

std::string monitored_metric_name(const RunState& state) {
  return state.criterion().substr(0, state.criterion().rfind(','));
}

std::tuple<bool, double, double> standing_of(const RunState::Member& member) {
  const auto loss = member.metrics().find("loss");
  return {member.has_score(), member.score(), loss == member.metrics().end() ? -INFINITY : -loss->second};
}

std::string seal_manifest(Manifest manifest) {
  manifest.set_checksum(kBlankChecksum);
  std::string text = to_json(manifest);
  const std::string checksum = Checksum().add(text).hex();
  return text.replace(text.find(kBlankChecksum), kBlankChecksum.size(), checksum);
}

Manifest open_manifest(std::string_view text) {
  Manifest manifest;
  if (!from_json(text, manifest)) throw bad_input("manifest.json does not parse");
  std::string blanked(text);
  if (const std::size_t at = blanked.find(manifest.checksum()); at != std::string::npos) {
    blanked.replace(at, kBlankChecksum.size(), kBlankChecksum);
  }
  if (Checksum().add(blanked).hex() != manifest.checksum())
    throw bad_input("manifest.json fails its checksum");
  migrate(manifest);
  return manifest;
}

}  // namespace lockstep
