#pragma once

#include "base/safetensors.h"
#include "worker/checkpoint/store.h"

// A sealed file is a safetensors file with its checksum in its metadata, so that both are replaced at once.
// The checksum is the file's CRC-32 with zeros for those digits, which Python's standard library can check.
namespace lockstep {

constexpr const char* kSealKey = "lockstep.crc32";

// Replaces `file` atomically. `produce` must use the given metadata, and write the whole header first.
void write_sealed(const fs::path& file, Metadata metadata,
                  const std::function<void(const ByteSink&, const Metadata&)>& produce);

// Throws bad input if the file has a checksum that does not match.
void check_seal(std::string_view bytes, std::string_view source);

}  // namespace lockstep
