#include "proto/search_space.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/names.h"
#include "base/text.h"
#include "proto/members.h"
#include "proto/param_groups.h"
#include "proto/yaml.h"

namespace lockstep {
namespace {

constexpr std::array<std::string_view, 4> kFixedForAllTrials{"task", "fake_data", "validation_fraction",
                                                             "split_seed"};

bool may_vary(const Setting& setting) {
  if (std::ranges::count(kFixedForAllTrials, setting.flag()) > 0) return false;
  return setting.about().role() != About::FREE || setting.flag() == "batch_size";
}

std::vector<std::string> words_of(const YAML::Node& choice) {
  if (choice.IsScalar()) return {choice.Scalar()};
  std::vector<std::string> words;
  for (const YAML::Node& word : choice.IsSequence() ? choice : YAML::Node()) {
    if (word.IsScalar()) words.push_back(word.Scalar());
  }
  if (!choice.IsSequence() || words.size() != choice.size())
    throw bad_input("a choice must be a value, or a list of values");
  return words;
}

std::string number_text(double value, bool whole) {
  return whole ? fmt::format("{:.0f}", value) : fmt::format("{}", value);
}

}  // namespace

struct SpaceReader {
  static SearchSpace::Range range(const YAML::Node& node, const Setting& setting) {
    SearchSpace::Range range{NAN, NAN, false, setting.is_integer()};
    for (const auto& entry : entries_of(node, "a range")) {
      const std::string key = to_lower(entry.first.Scalar());
      if (key == "log") {
        if (!YAML::convert<bool>::decode(entry.second, range.logarithmic))
          throw bad_input("log must be true or false");
      } else if (key == "low" || key == "high") {
        (key == "low" ? range.low : range.high) = parse_number<double>(entry.second.Scalar()).value_or(NAN);
      } else {
        throw bad_input("{}", unknown_name("key", key, {"low", "high", "log"}));
      }
    }
    if (!std::isfinite(range.high - range.low) || range.low > range.high)
      throw bad_input("expected a list of choices, or two numbers in order: {{low: 0.1, high: 1}}");
    if (range.logarithmic && range.low <= 0) throw bad_input("a log range must start above 0");
    return range;
  }

  static SearchSpace::Dimension dimension(const Setting& setting, const YAML::Node& node, std::string origin,
                                          const Choices& choices) {
    if (!may_vary(setting)) throw bad_input("it is the same for all trials, and can't be searched");
    SearchSpace::Dimension dimension{&setting, std::move(origin)};
    Config scratch;
    if (!node.IsSequence() || node.size() == 0) {
      dimension.range = range(node.IsMap() ? node : YAML::Node(), setting);
      for (const double end : {dimension.range.low, dimension.range.high})
        setting.assign(scratch, {number_text(end, false)});
      return dimension;
    }
    for (const YAML::Node& choice : node) {
      setting.assign(scratch, dimension.choices.emplace_back(setting.is_groups() ? group_words(choice)
                                                                                 : words_of(choice)));
      if ((setting.about().per_member() && dimension.choices.back().size() != 1) ||
          !member_lists(scratch).empty())
        throw bad_input("a trial takes one value");
      for (const std::string& word : dimension.choices.back()) find_choice(choices, setting.flag(), word);
    }
    return dimension;
  }
};

SearchSpace::SearchSpace(const std::filesystem::path& file, const Choices& choices) {
  std::vector<YAML::Node> documents = load_yaml(read_text_file(file), file.string());
  std::erase_if(documents, [](const YAML::Node& document) { return document.IsNull(); });
  if (documents.size() != 1 || !documents[0].IsMap() || documents[0].size() == 0)
    throw bad_input("{}: expected one map of settings, such as 'lr: {{low: 0.001, high: 1, log: true}}'",
                    file.string());
  for (const auto& entry : entries_of(documents[0], file.string())) {
    const std::string origin =
        fmt::format("{}:{}: {}", file.string(), entry.first.Mark().line + 1, entry.first.Scalar());
    try {
      const Setting& setting = find_setting(entry.first.Scalar());
      if (!dimensions_.emplace(setting.flag(), SpaceReader::dimension(setting, entry.second, origin, choices))
               .second)
        throw bad_input("it is there twice");
    } catch (const Error& error) {
      throw bad_input("{}: {}", origin, error.what());
    }
  }
}

Assignments SearchSpace::draw(Random random) const {
  Assignments layer;
  for (const auto& [name, dimension] : dimensions_) {
    const auto& [setting, origin, choices, range] = dimension;
    if (!choices.empty()) {
      layer.push_back({setting, choices[random.below(std::ssize(choices))], origin});
      continue;
    }
    const double high = range.whole ? range.high + 1 : range.high;
    const double drawn = range.logarithmic ? std::exp(random.uniform(std::log(range.low), std::log(high)))
                                           : random.uniform(range.low, high);
    // Four digits are as good as seventeen, and can be typed again.
    const double value =
        range.whole ? std::floor(drawn) : parse_number<double>(fmt::format("{:.4g}", drawn)).value_or(drawn);
    layer.push_back({setting, {number_text(std::clamp(value, range.low, range.high), range.whole)}, origin});
  }
  return layer;
}

}  // namespace lockstep
