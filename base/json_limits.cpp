#include "base/json_limits.h"

#include "base/error.h"

namespace lockstep {
namespace {

constexpr std::int64_t kMaxValues = 4 << 20;

}  // namespace

void check_json_limits(std::string_view text, std::string_view name, int deepest) {
  std::int64_t depth = 0;
  std::int64_t values = 0;
  bool quoted = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char c = text[at];
    if (c == '"') quoted = !quoted;
    if (c == '\\') ++at;
    if (quoted) continue;
    const bool opens = c == '[' || c == '{';
    if (c == ']' || c == '}') --depth;
    if (opens && ++depth > deepest) throw bad_input("{} is nested more than {} deep", name, deepest);
    if ((opens || c == ',') && ++values > kMaxValues)
      throw bad_input("{} has more than {} values", name, kMaxValues);
  }
}

}  // namespace lockstep
