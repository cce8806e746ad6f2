#include "proto/yaml.h"

#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/emitfromevents.h>

#include <algorithm>
#include <list>
#include <set>
#include <sstream>
#include <utility>

#include "base/error.h"

namespace lockstep {
namespace {

// Every value comes with one of these characters, and costs the parser most of a kilobyte.
constexpr std::string_view kMarks = ",:-?[{";
constexpr std::int64_t kMaxMarks = 100'000;

// At a comma outside all brackets, yaml-cpp finds one empty document after another without moving on.
void refuse_endless_documents(const std::string& text) {
  struct Starts : YAML::EmitFromEvents {  // The base class handles all other events.
    using EmitFromEvents::EmitFromEvents;
    void OnDocumentStart(const YAML::Mark& mark) override {
      if (std::exchange(last, mark.pos) == mark.pos)
        throw YAML::ParserException(mark, "stray punctuation, such as a comma");
    }
    int last = -1;
  };
  YAML::Emitter unused;
  Starts starts(unused);
  std::istringstream stream(text);
  for (YAML::Parser parser(stream); parser.HandleNextDocument(starts);) {
  }
}

using Entries = std::vector<std::pair<YAML::Node, YAML::Node>>;

// These limits are needed because aliases can form a cycle, or stand for far more than the file holds.
constexpr std::size_t kMostMergedMaps = 100;
constexpr std::size_t kMostVisits = 10'000;

std::vector<YAML::Node> values_of(const YAML::Node& node) {
  std::vector<YAML::Node> values;
  if (!node.IsMap() && !node.IsSequence()) return values;
  for (const auto& entry : node)
    values.push_back(node.IsMap() ? entry.second : static_cast<const YAML::Node&>(entry));
  return values;
}

}  // namespace

Entries entries_of(const YAML::Node& map, std::string_view source) {
  Entries entries;
  std::set<std::string> hidden;  // Keys of earlier maps hide the same keys in later ones.
  std::list<YAML::Node> maps{map};
  for (auto next = maps.begin(); next != maps.end(); ++next) {
    std::set<std::string> keys;
    for (const auto& entry : *next) {
      if (entry.first.Scalar() != "<<") {
        if (!hidden.contains(entry.first.Scalar())) entries.emplace_back(entry.first, entry.second);
        keys.insert(entry.first.Scalar());
        continue;
      }
      const auto merged =
          entry.second.IsSequence() ? values_of(entry.second) : std::vector<YAML::Node>{entry.second};
      if (!std::ranges::all_of(merged, &YAML::Node::IsMap) || maps.size() + merged.size() > kMostMergedMaps)
        throw bad_input("{}:{}: << takes maps, and at most {} in all", source, entry.first.Mark().line + 1,
                        kMostMergedMaps);
      maps.insert(std::next(next), merged.begin(), merged.end());
    }
    hidden.merge(keys);
  }
  return entries;
}

bool is_aliased(const YAML::Node& value, const YAML::Node& document) {
  std::vector<YAML::Node> wanted = values_of(value);
  wanted.push_back(value);
  std::list<YAML::Node> pending;
  bool seen = false;
  for (const YAML::Node& top : values_of(document)) {
    if (seen || !top.is(value)) pending.push_back(top);
    seen = seen || top.is(value);
  }
  for (std::size_t visits = 0; !pending.empty() && visits + pending.size() < kMostVisits;
       ++visits, pending.pop_front()) {
    if (std::ranges::any_of(wanted, [&](const YAML::Node& node) { return node.is(pending.front()); }))
      return true;
    std::ranges::copy(values_of(pending.front()), std::back_inserter(pending));
  }
  return false;
}

std::vector<YAML::Node> load_yaml(const std::string& text, std::string_view source) {
  if (std::ranges::count_if(text, [](char c) { return kMarks.find(c) != std::string_view::npos; }) >
      kMaxMarks)
    throw bad_input("{} is too large: it has over {} of the characters {}", source, kMaxMarks, kMarks);
  try {
    refuse_endless_documents(text);
    return YAML::LoadAll(text);
  } catch (const YAML::DeepRecursion& error) {
    throw bad_input("{}:{}: it is nested too deeply", source, error.mark.line + 1);
  } catch (const YAML::Exception& error) {
    const bool tabs = text.find("\n\t") != std::string::npos;
    const bool star = error.msg.find("anchor is not defined") != std::string::npos ||
                      error.msg.find("alias") != std::string::npos;
    throw bad_input("{}:{}: {}{}", source, error.mark.line + 1, error.msg,
                    star   ? " (quote a pattern that begins with *)"
                    : tabs ? " (indent with spaces, not tabs)"
                           : "");
  }
}

}  // namespace lockstep
