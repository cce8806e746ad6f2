#include "worker/checkpoint/sealed_file.h"

#include <zlib.h>

#include "base/error.h"

namespace lockstep {
namespace {

constexpr std::string_view kZeros = "00000000";

class Crc {
 public:
  Crc& add(std::string_view bytes) {
    if (!bytes.empty())
      value_ = ::crc32_z(value_, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
    return *this;
  }
  std::string hex() const { return fmt::format("{:08x}", value_); }

 private:
  uLong value_ = 0;
};

std::string entry_with(std::string_view digits) { return fmt::format(R"("{}":"{}")", kSealKey, digits); }

}  // namespace

void write_sealed(const fs::path& file, Metadata metadata,
                  const std::function<void(const ByteSink&, const Metadata&)>& produce) {
  metadata[kSealKey] = kZeros;
  AtomicFile output(file);
  std::string header;
  Crc crc;
  const auto sink = [&](std::string_view bytes) {
    if (header.empty()) header = bytes;
    crc.add(bytes);
    output.write(bytes);
  };
  produce(sink, metadata);
  const std::string blank = entry_with(kZeros);
  output.overwrite_start(header.replace(header.find(blank), blank.size(), entry_with(crc.hex())));
  output.commit();
}

void check_seal(std::string_view bytes, std::string_view source) {
  const std::string stored = read_metadata(bytes)[kSealKey];
  if (stored.empty()) return;
  const std::string entry = entry_with(stored);
  if (const std::size_t at = bytes.find(entry); at != std::string_view::npos) {
    Crc crc;
    if (crc.add(bytes.substr(0, at)).add(entry_with(kZeros)).add(bytes.substr(at + entry.size())).hex() ==
        stored)
      return;
  }
  throw bad_input(
      "{} fails its checksum; the command that trained it rebuilds it. If you have edited it, leave '{}' out "
      "of its metadata",
      source, kSealKey);
}

}  // namespace lockstep
