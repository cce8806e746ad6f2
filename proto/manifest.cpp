#include "proto/manifest.h"

#include <google/protobuf/util/json_util.h>

#include "base/checksum.h"
#include "base/error.h"

namespace lockstep {
namespace {

constexpr std::string_view kBlankChecksum = "0000000000000000";

}  // namespace

std::string seal_manifest(Manifest manifest) {
  manifest.set_checksum(kBlankChecksum);
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  options.always_print_fields_with_no_presence = true;
  options.unquote_int64_if_possible = true;
  std::string text;
  if (const auto status = google::protobuf::util::MessageToJsonString(manifest, &text, options);
      !status.ok()) {
    throw failure("cannot write the manifest: {}", status.message());
  }
  const std::string checksum = Checksum().add(text).hex();
  return text.replace(text.find(kBlankChecksum), kBlankChecksum.size(), checksum);
}

Manifest open_manifest(std::string_view text) {
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;  // so that a later format gets as far as its version
  Manifest manifest;
  if (!google::protobuf::util::JsonStringToMessage(text, &manifest, options).ok()) {
    throw bad_input("manifest.json does not parse");
  }
  std::string blanked(text);
  if (const std::size_t at = blanked.find(manifest.checksum()); at != std::string::npos) {
    blanked.replace(at, kBlankChecksum.size(), kBlankChecksum);
  }
  if (Checksum().add(blanked).hex() != manifest.checksum())
    throw bad_input("manifest.json fails its checksum");
  return manifest;
}

}  // namespace lockstep
