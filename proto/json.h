#pragma once

#include <string>
#include <string_view>

namespace google::protobuf {
class Message;
}

namespace lockstep {

// Returns the message as JSON, with the schema's field names and with every field present.
std::string to_json(const google::protobuf::Message& message);

// Parses `text` into `message`, and returns whether it could. Fields from a later version are ignored.
bool from_json(std::string_view text, google::protobuf::Message& message);

}  // namespace lockstep
