#include "proto/members.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "proto/layers.h"
#include "proto/scalars.h"

namespace lockstep {

std::vector<MemberList> member_lists(const Config& config) {
  std::vector<MemberList> lists;
  for (const Setting& setting : all_settings()) {
    if (setting.about().per_member()) lists.push_back({&setting, "", split_list(setting.text(config))});
  }
  for (int number = 1; const ParamGroup& group : config.trainer().param_groups()) {
    for (const auto& [key, values] :
         {std::pair("lr_scale", &group.lr_scale()), {"weight_decay", &group.weight_decay()}}) {
      MemberList& list =
          lists.emplace_back(&find_setting("param_groups"), fmt::format(".{}.{}", number, key));
      std::ranges::transform(*values, std::back_inserter(list.words), real_text);
    }
    ++number;
  }
  std::erase_if(lists, [](const MemberList& list) { return list.words.size() <= 1; });
  return lists;
}

int member_count(const Config& config) {
  const auto lists = member_lists(config);
  return lists.empty() ? 1 : static_cast<int>(lists.front().words.size());
}

std::string describe_member(const Config& config, int member) {
  std::vector<std::string> parts;
  for (const auto& [setting, part, words] : member_lists(config)) {
    if (std::ranges::count(words, words.front()) < std::ssize(words))
      parts.push_back(fmt::format("{}{}={}", setting->flag(), part, words[member]));
  }
  return fmt::format("{}", fmt::join(parts, " "));
}

std::string member_file(std::string_view solo_name, int member, int members) {
  if (members == 1) return std::string(solo_name);
  const std::size_t dot = solo_name.rfind('.');
  return fmt::format("{}-{}{}", solo_name.substr(0, dot), member, solo_name.substr(dot));
}

}  // namespace lockstep
