#pragma once

#include "base/safetensors.h"
#include "worker/checkpoint/store.h"

// A safetensors file whose metadata has its own checksum, so that the two are replaced as one. That is the
// CRC-32 of the file with zeros in place of its digits, which Python can check without a further package.
namespace lockstep {

constexpr const char* kSealKey = "lockstep.crc32";

// Replaces `file` atomically. `produce` writes it with the metadata that it is given, and the whole header
// first.
void write_sealed(const fs::path& file, Metadata metadata,
                  const std::function<void(const ByteSink&, const Metadata&)>& produce);

// Throws bad input if the file has a checksum, and fails it.
void check_seal(std::string_view bytes, std::string_view source);

}  // namespace lockstep
