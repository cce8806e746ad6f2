#pragma once

#include <string>
#include <string_view>

#include "proto/manifest.pb.h"

namespace lockstep {

constexpr int kCheckpointFormat = 1;

// The text of manifest.json, sealed with its own checksum.
std::string seal_manifest(Manifest manifest);

// Throws bad input when the text is not as it was sealed. The format version is the caller's to check.
Manifest open_manifest(std::string_view text);

}  // namespace lockstep
