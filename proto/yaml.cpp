#include "proto/yaml.h"

#include <yaml-cpp/depthguard.h>
#include <yaml-cpp/emitfromevents.h>

#include <algorithm>
#include <sstream>
#include <utility>

#include "base/error.h"

namespace lockstep {
namespace {

// Every value comes with one of these, and costs the parser most of a kilobyte.
constexpr std::string_view kMarks = ",:-?[{";
constexpr std::int64_t kMaxMarks = 100'000;

// At a comma outside all brackets, yaml-cpp finds one empty document after another without moving on.
void refuse_endless_documents(const std::string& text) {
  struct Starts : YAML::EmitFromEvents {  // which answers all other events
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

}  // namespace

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
    throw bad_input("{}:{}: {}{}", source, error.mark.line + 1, error.msg,
                    tabs ? " (indent with spaces, not tabs)" : "");
  }
}

}  // namespace lockstep
