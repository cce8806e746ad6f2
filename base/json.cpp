#include "base/json.h"

#include "base/error.h"
#include "base/json_limits.h"

namespace lockstep {

nlohmann::json parse_json(std::string_view text, std::string_view name, int deepest) {
  check_json_limits(text, name, deepest);
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    throw bad_input("{} is damaged: {}", name, error.what());
  }
}

nlohmann::json parse_json_or_null(std::string_view text) {
  try {
    return parse_json(text, "");
  } catch (const Error&) {
    return nullptr;
  }
}

std::string dump_json(const nlohmann::ordered_json& json, int indent) {
  return json.dump(indent, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

}  // namespace lockstep
