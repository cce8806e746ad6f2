#include "proto/param_groups.h"

#include <fmt/ranges.h>

#include <set>

#include "base/names.h"
#include "base/text.h"
#include "proto/scalars.h"
#include "proto/yaml.h"

namespace lockstep {
namespace {

constexpr std::string_view kExpected =
    "expected a list of maps, such as [{match: ['head', '*.bias'], lr_scale: 10}]";

// Returns the values of a YAML list, or of one scalar with commas, as other settings take them.
std::vector<std::string> values_under(const YAML::Node& value) {
  if (value.IsScalar()) return split(value.Scalar(), ",");
  if (value.IsMap()) throw bad_input("expected a value or a list, not a map");
  std::vector<std::string> words;
  for (const YAML::Node& element : value) {
    if (!element.IsScalar()) throw bad_input("expected a flat list of values");
    words.push_back(element.Scalar());
  }
  return words;
}

void store_in(ParamGroup& group, const std::string& key, const std::vector<std::string>& words) {
  if (key == "match") return group.mutable_match()->Assign(words.begin(), words.end());
  if (key == "optimizer") {
    if (words.size() > 1) throw bad_input("expected one value, not {}", words.size());
    return group.set_optimizer(words.empty() ? "" : to_lower(words[0]));
  }
  auto& numbers = key == "lr_scale" ? *group.mutable_lr_scale() : *group.mutable_weight_decay();
  for (const std::string& word : words) {
    numbers.Add(parse_real(word));
    check_range(parse_real(word), "[0,)");
  }
}

void check_key(const std::string& key) {
  const std::vector<std::string> keys{"match", "lr_scale", "weight_decay", "optimizer"};
  if (key == "lr") throw bad_input("a group has no lr; give lr_scale, its rate over the run's");
  if (key == "params") throw bad_input("a group has no params; give match, with patterns of their names");
  if (key == "momentum" || key == "betas" || key == "eps")
    throw bad_input("a group has no {}; all groups share the run's", key);
  if (std::ranges::count(keys, key) == 0) throw bad_input("{}", unknown_name("key", key, keys));
}

ParamGroup group_from(const YAML::Node& map) {
  if (!map.IsMap()) throw bad_input("{}", kExpected);
  ParamGroup group;
  std::set<std::string> seen;
  for (const auto& [name, value] : entries_of(map, "a group")) {
    check_key(name.Scalar());
    try {
      if (!seen.insert(name.Scalar()).second) throw bad_input("it is there twice");
      store_in(group, name.Scalar(), values_under(value));
    } catch (const Error& error) {
      throw bad_input("{}: {}", name.Scalar(), error.what());
    }
  }
  if (group.match().empty()) throw bad_input("each group needs a match: patterns of its parameters' names");
  return group;
}

std::string list_text(const auto& values, const auto& text_of) {
  std::vector<std::string> texts;
  std::ranges::transform(values, std::back_inserter(texts), text_of);
  return texts.size() == 1 ? texts[0] : fmt::format("[{}]", fmt::join(texts, ", "));
}

}  // namespace

std::vector<std::string> group_words(const YAML::Node& value) {
  if (value.IsScalar()) return group_words(std::string_view(value.Scalar()));
  if (value.IsMap()) return {group_text(group_from(value))};
  std::vector<std::string> words;
  for (const YAML::Node& map : value) words.push_back(group_text(group_from(map)));
  return words;
}

std::vector<std::string> group_words(std::string_view text) {
  text = trim(text);
  if (text.empty()) return {};
  if (!text.starts_with('[') && !text.starts_with('{')) throw bad_input("{}", kExpected);
  const std::string list = text.starts_with('[') ? std::string(text) : fmt::format("[{}]", text);
  const std::vector<YAML::Node> documents = load_yaml(list, "its text");
  if (documents.size() != 1) throw bad_input("{}", kExpected);
  return group_words(documents[0]);
}

ParamGroup parse_group(const std::string& word) {
  const std::vector<YAML::Node> documents = load_yaml(word, "a group");
  return group_from(documents.size() == 1 ? documents[0] : YAML::Node());
}

std::string group_text(const ParamGroup& group) {
  std::vector<std::string> patterns;
  std::ranges::transform(group.match(), std::back_inserter(patterns), string_text);
  std::string text = fmt::format("{{match: [{}]", fmt::join(patterns, ", "));
  if (!group.lr_scale().empty()) text += ", lr_scale: " + list_text(group.lr_scale(), real_text);
  if (!group.weight_decay().empty()) text += ", weight_decay: " + list_text(group.weight_decay(), real_text);
  if (!group.optimizer().empty()) text += ", optimizer: " + string_text(group.optimizer());
  return text + "}";
}

}  // namespace lockstep
