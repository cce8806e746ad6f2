#include "proto/choices.h"

#include <algorithm>

#include "base/names.h"
#include "base/text.h"
#include "proto/foreign.h"
#include "proto/schema.h"

namespace lockstep {

bool Choice::reads(const std::string& setting) const {
  return std::ranges::count(split(settings, " "), setting) > 0;
}

std::vector<std::string> names_of(const std::vector<Choice>& values) {
  std::vector<std::string> names(values.size());
  std::ranges::transform(values, names.begin(), &Choice::name);
  return names;
}

const Choice* find_choice(const Choices& choices, const std::string& flag, const std::string& name) {
  const auto values = choices.find(flag);
  if (values == choices.end()) return nullptr;
  if (!find_setting(flag).about().registered()) {
    // A program's own entry comes after ours, and keeps its name if a later release takes that too.
    const auto last = std::ranges::find(values->second.rbegin(), values->second.rend(), name, &Choice::name);
    return last == values->second.rend() ? nullptr : &*last;
  }
  const std::string lower = to_lower(name);
  if (std::ranges::count(values->second, lower, &Choice::name) == 0)
    refuse_foreign(flag + "=" + lower, "'" + name + "'");
  return &find_named(values->second, "value", lower);
}

}  // namespace lockstep
