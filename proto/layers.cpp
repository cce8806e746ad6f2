#include "proto/layers.h"

#include <algorithm>
#include <filesystem>

#include "base/error.h"
#include "base/names.h"
#include "base/text.h"
#include "proto/foreign.h"
#include "proto/param_groups.h"
#include "proto/presets.h"
#include "proto/validate.h"
#include "proto/yaml.h"

namespace lockstep {
namespace {

template <typename Function>
decltype(auto) at_origin(std::string_view origin, const Function& function) {
  try {
    return function();
  } catch (const Error& error) {
    throw bad_input("{}: {}", origin, error.what());
  }
}

std::vector<std::string> words_of(const Setting& setting, const YAML::Node& value) {
  if (value.IsNull()) {  // Python's None turns a setting off.
    const std::string& initial = setting.about().initial();
    if (initial.empty())
      return setting.is_list() ? std::vector<std::string>() : std::vector{setting.word_for_nothing()};
    if (std::ranges::count(split("0 -1 none auto", " "), initial) == 0) throw bad_input("has no value");
    return {initial};
  }
  if (setting.is_groups()) return group_words(value);
  if (value.IsScalar()) return setting.is_list() ? split_list(value.Scalar()) : std::vector{value.Scalar()};
  if (value.IsMap() || !setting.is_list()) {
    throw bad_input("expected a value of type {}, not a {}", setting.type_name(),
                    value.IsMap() ? "map" : "list");
  }
  std::vector<std::string> words;
  for (const YAML::Node& element : value) {
    if (!element.IsScalar()) throw bad_input("expected a flat list of values");
    words.push_back(element.Scalar());
  }
  return words;
}

bool is_section(const std::string& name) { return Config::descriptor()->FindFieldByName(name) != nullptr; }

bool names_a_setting(const std::string& name) {
  try {
    find_setting(name);
    return true;
  } catch (const Error&) {
    return false;
  }
}

void read_map(const YAML::Node& map, const std::string& prefix, std::string_view source, Assignments& layer) {
  for (const auto& entry : entries_of(map, source)) {
    const std::string name = prefix + entry.first.Scalar();
    // An entry such as `defaults: &defaults` is skipped, because it exists only to be referred to.
    if (prefix.empty() && !is_section(name) && !names_a_setting(name) && is_aliased(entry.second, map))
      continue;
    const std::string place = fmt::format("{}:{}", source, entry.first.Mark().line + 1);
    if (is_section(name) && (entry.second.IsMap() || entry.second.IsNull())) {
      read_map(entry.second, name + ".", source, layer);
      continue;
    }
    if (prefix.empty() &&
        ((entry.second.IsMap() && name != "param_groups") || (is_section(name) && name != "task"))) {
      if (is_section(name)) throw bad_input("{}: the section '{}' must be a map of settings", place, name);
      throw bad_input("{}: {}", place, unknown_name("section", name, {"task", "trainer", "runtime"}));
    }
    const Setting* setting = at_origin(place, [&] { return &find_setting(name); });
    const std::string origin = fmt::format("{}: {}", place, setting->key());
    if (const auto first = std::ranges::find(layer, setting, &Assignment::setting); first != layer.end()) {
      throw bad_input("{} is set twice; the first is at {}", origin, first->origin);
    }
    layer.push_back({setting, at_origin(origin, [&] { return words_of(*setting, entry.second); }), origin});
  }
}

std::string unquoted(std::string_view text) {
  const bool quoted = text.size() >= 2 && text.front() == text.back() && (text[0] == '\'' || text[0] == '"');
  return std::string(quoted ? text.substr(1, text.size() - 2) : text);
}

// Splits at the commas that are outside brackets and quotes.
std::vector<std::string> split_pairs(std::string_view text) {
  std::vector<std::string> pairs(1);
  int depth = 0;
  char quote = 0;
  for (const char c : text) {
    if (quote != 0) {
      if (c == quote) quote = 0;
    } else if (c == '\'' || c == '"') {
      quote = c;
    } else if (c == '[' || c == ']' || c == '{' || c == '}') {
      depth += c == '[' || c == '{' ? 1 : -1;
    } else if (c == ',' && depth == 0) {
      pairs.emplace_back();
      continue;
    }
    pairs.back() += c;
  }
  if (depth != 0 || quote != 0)
    throw bad_input("--params_override: a bracket or quote is left open in '{}'", text);
  std::erase_if(pairs, [](const std::string& pair) { return trim(pair).empty(); });
  return pairs;
}

void apply(const Assignment& assignment, Config& config) {
  at_origin(assignment.origin, [&] { assignment.setting->assign(config, assignment.words); });
}

// Turns a batch_size of "auto" into auto_batch_size, which a later number undoes. batch_size keeps its value,
// since the global batch may follow from it.
Assignments with_auto_batch_size(const Assignments& given) {
  const Setting& automatic = find_setting("auto_batch_size");
  Assignments layer;
  for (const Assignment& assignment : given) {
    const bool is_size = assignment.setting->flag() == "batch_size";
    const bool is_auto = is_size && assignment.words.size() == 1 && to_lower(assignment.words[0]) == "auto";
    const bool undoes = is_size && std::ranges::count(layer, &automatic, &Assignment::setting) > 0;
    if (is_auto || undoes) layer.push_back({&automatic, {is_auto ? "true" : "false"}, assignment.origin});
    if (!is_auto) layer.push_back(assignment);
  }
  return layer;
}

}  // namespace

Assignments parse_document(const std::string& text, std::string_view source) {
  if (trim(text).empty()) throw bad_input("{} is empty", source);
  Assignments layer;
  for (const YAML::Node& document : load_yaml(text, source)) {
    if (!document.IsMap() && !document.IsNull()) {
      throw bad_input("{}:{}: expected 'key: value' under the sections task, trainer and runtime", source,
                      document.Mark().line + 1);
    }
    read_map(document, "", source, layer);
  }
  return layer;
}

Assignments parse_overrides(const std::string& text) {
  const std::size_t equals = text.find('=');
  if (equals == std::string::npos || text.find_first_of(":{") < equals) {
    std::error_code ignored;
    if (std::filesystem::exists(text, ignored)) return parse_document(read_text_file(text), text);
    if (text.find(':') != std::string::npos) return parse_document(text, "--params_override");
  }
  Assignments layer;
  for (const std::string_view pair : split_pairs(text)) {
    const std::size_t at = pair.find('=');
    if (at == std::string_view::npos) {
      throw bad_input("--params_override: expected key=value, not '{}'; write a list as key=[1,2]", pair);
    }
    const Setting* setting =
        at_origin("--params_override", [&] { return &find_setting(trim(pair.substr(0, at))); });
    const std::string origin = "--params_override: " + setting->key();
    layer.push_back({setting, words_in(*setting, unquoted(trim(pair.substr(at + 1))), origin), origin});
  }
  return layer;
}

std::vector<std::string> split_list(std::string_view text) {
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  std::vector<std::string> words = split(text, ",");
  std::ranges::transform(words, words.begin(), unquoted);
  return words;
}

std::vector<std::string> words_in(const Setting& setting, const std::string& text, std::string_view origin) {
  if (setting.is_groups()) return at_origin(origin, [&] { return group_words(std::string_view(text)); });
  return setting.is_list() ? split_list(text) : std::vector{text};
}

std::vector<const Choice*> Configuration::entries(const std::string& flag) const {
  std::vector<const Choice*> selected;
  const auto add = [&](const std::string& name, std::string_view setting) {
    try {
      if (const Choice* entry = find_choice(choices, flag, name)) selected.push_back(entry);
    } catch (const Error& error) {
      throw bad_input("{}: {}", origin(setting), error.what());
    }
  };
  add(find_setting(flag).word(values), flag);
  for (const ParamGroup& group : values.trainer().param_groups()) {
    if (flag == "optimizer" && !group.optimizer().empty()) add(group.optimizer(), "param_groups");
  }
  return selected;
}

std::string Configuration::origin(std::string_view name) const {
  const Setting& setting = find_setting(name);
  const auto found = origins.find(setting.key());
  return found != origins.end() ? found->second : "--" + setting.flag();
}

bool Configuration::chosen(const Setting& setting) const {
  if (!given(setting.key())) return false;
  const std::string value = setting.text(values);
  if (value != setting.text(default_config()) && value != setting.text(preset)) return true;
  const bool turns_off = std::ranges::count(split(R"(false 0 -1 auto [] "")", " "), value) > 0;
  return origin(setting.key()) == "--" + setting.flag() && !turns_off;
}

void Configuration::require(bool holds, std::string_view setting, std::string_view problem) const {
  if (!holds) throw bad_input("{}: {}", origin(setting), problem);
}

Configuration resolve_layers(const Assignments& given, Choices choices) {
  const Assignments assignments = with_auto_batch_size(given);
  Configuration configuration{.values = default_config(), .choices = std::move(choices)};
  for (const Assignment& assignment : assignments) {
    configuration.origins[assignment.setting->key()] = assignment.origin;
    if (assignment.setting->flag() == "experiment") apply(assignment, configuration.values);
  }
  const Preset preset = at_origin(configuration.origin("experiment"), [&] {
    const std::string name = to_lower(configuration.values.task().experiment());
    refuse_foreign("experiment=" + name, "'" + name + "'");
    return find_named(presets(), "experiment", name);
  });
  for (const Assignment& assignment : parse_document(std::string(preset.yaml), preset.name)) {
    apply(assignment, configuration.values);
  }
  configuration.preset = configuration.values;
  for (const Assignment& assignment : assignments) apply(assignment, configuration.values);
  complete_and_validate(configuration, configuration.preset);
  return configuration;
}

Config read_config(const std::filesystem::path& file) {
  Config config = default_config();
  for (const Assignment& assignment : parse_document(read_text_file(file), file.string()))
    apply(assignment, config);
  return config;
}

std::map<std::string, std::string> to_texts(const Config& config) {
  std::map<std::string, std::string> texts;
  for (const Setting& setting : all_settings()) texts[setting.key()] = setting.text(config);
  return texts;
}

Config from_texts(const std::map<std::string, std::string>& texts) {
  Config config = default_config();
  for (const Setting& setting : all_settings()) {
    if (const auto found = texts.find(setting.key()); found != texts.end()) {
      for (const Assignment& assignment :
           parse_document(setting.key() + ": " + found->second, "the manifest"))
        apply(assignment, config);
    }
  }
  return config;
}

}  // namespace lockstep
