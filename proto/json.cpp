#include "proto/json.h"

#include <google/protobuf/util/json_util.h>

#include "base/error.h"

namespace lockstep {

std::string to_json(const google::protobuf::Message& message) {
  google::protobuf::util::JsonPrintOptions options;
  options.add_whitespace = true;
  options.preserve_proto_field_names = true;
  options.always_print_fields_with_no_presence = true;
  options.unquote_int64_if_possible = true;
  std::string text;
  if (const auto status = google::protobuf::util::MessageToJsonString(message, &text, options);
      !status.ok()) {
    throw failure("cannot write a {} as JSON: {}", message.GetTypeName(), status.message());
  }
  return text;
}

bool from_json(std::string_view text, google::protobuf::Message& message) {
  google::protobuf::util::JsonParseOptions options;
  options.ignore_unknown_fields = true;
  return google::protobuf::util::JsonStringToMessage(text, &message, options).ok();
}

}  // namespace lockstep
