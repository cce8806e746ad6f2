#include "proto/choices.h"

#include <algorithm>

#include "base/names.h"
#include "base/text.h"
#include "proto/foreign.h"
#include "proto/schema.h"

namespace lockstep {

std::vector<std::string> names_of(const std::vector<Choice>& values) {
  std::vector<std::string> names(values.size());
  std::ranges::transform(values, names.begin(), &Choice::name);
  return names;
}

const Choice* find_choice(const Choices& choices, const std::string& flag, const std::string& name) {
  const auto values = choices.find(flag);
  if (values == choices.end() || !find_setting(flag).about().registered()) return nullptr;
  const std::string lower = to_lower(name);
  if (std::ranges::count(values->second, lower, &Choice::name) == 0)
    refuse_foreign(flag + "=" + lower, "'" + name + "'");
  return &find_named(values->second, "value", lower);
}

}  // namespace lockstep
