#include "proto/members.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "proto/layers.h"

namespace lockstep {
namespace {

std::map<const Setting*, std::vector<std::string>> member_lists(const Config& config) {
  std::map<const Setting*, std::vector<std::string>> lists;
  for (const Setting& setting : all_settings()) {
    if (!setting.about().per_member()) continue;
    if (auto words = split_list(setting.text(config)); words.size() > 1) lists[&setting] = std::move(words);
  }
  return lists;
}

}  // namespace

int member_count(const Config& config) {
  const auto lists = member_lists(config);
  return lists.empty() ? 1 : static_cast<int>(lists.begin()->second.size());
}

std::string describe_member(const Config& config, int member) {
  std::vector<std::string> parts;
  for (const auto& [setting, words] : member_lists(config)) {
    if (std::ranges::count(words, words.front()) < std::ssize(words))
      parts.push_back(fmt::format("{}={}", setting->flag(), words[member]));
  }
  return fmt::format("{}", fmt::join(parts, " "));
}

Config solo_config(const Config& config, int member) {
  Config solo = config;
  for (const auto& [setting, words] : member_lists(config)) setting->assign(solo, {words[member]});
  return solo;
}

std::string member_file(std::string_view solo_name, int member, int members) {
  if (members == 1) return std::string(solo_name);
  const std::size_t dot = solo_name.rfind('.');
  return fmt::format("{}-{}{}", solo_name.substr(0, dot), member, solo_name.substr(dot));
}

}  // namespace lockstep
