#include "proto/manifest.h"

#include "base/checksum.h"
#include "base/error.h"
#include "proto/json.h"

namespace lockstep {
namespace {

constexpr std::string_view kBlankChecksum = "0000000000000000";

}  // namespace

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
  return manifest;
}

}  // namespace lockstep
