#pragma once

#include <string>
#include <string_view>

namespace google::protobuf {
class Message;
}

namespace lockstep {

// With the schema's own field names, and every field present.
std::string to_json(const google::protobuf::Message& message);

// Passes over fields that a later version has added. Returns whether the text parsed.
bool from_json(std::string_view text, google::protobuf::Message& message);

}  // namespace lockstep
