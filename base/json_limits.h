#pragma once

#include <string_view>

namespace lockstep {

// Throws bad input, which calls the text `name`, for JSON that would cost a parser too much stack or memory.
// The check is one quick pass, to be made before parsing.
void check_json_limits(std::string_view text, std::string_view name, int deepest);

}  // namespace lockstep
