#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>

namespace lockstep {

constexpr int kMaxJsonDepth = 64;

// Throws bad input, which calls the text `name`, if it is not JSON or is past the limits of json_limits.h.
nlohmann::json parse_json(std::string_view text, std::string_view name, int deepest = kMaxJsonDepth);

// Returns null instead of throwing. This suits the files of a run folder, which a kill may have torn.
nlohmann::json parse_json_or_null(std::string_view text);

// Bytes that are not UTF-8, as in a file's name, become U+FFFD. An `indent` of -1 gives one line.
std::string dump_json(const nlohmann::ordered_json& json, int indent = -1);

}  // namespace lockstep
