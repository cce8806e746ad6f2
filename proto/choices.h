#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace lockstep {

struct Configuration;

// A Choice is one value of a setting whose values are a registry's entries, such as --optimizer.
struct Choice {
  std::string name;
  std::string summary;
  // The entry reads these settings, separated by spaces. A setting that some entries list is refused with the
  // entries that don't.
  std::string settings;
  // If there is a check, it throws bad input for a configuration that this entry can't run with.
  std::function<void(const Configuration&)> check;
  // The entry gives these values to settings that the user leaves out, as in --params_override:
  // "momentum=0.95".
  std::string defaults;

  bool reads(const std::string& setting) const;
};

// Choices lists the entries by flag. A setting that is missing here takes any value. So does one that is not
// `registered`, such as --model, which may name a file.
using Choices = std::map<std::string, std::vector<Choice>>;

std::vector<std::string> names_of(const std::vector<Choice>& values);

// Returns the entry called `name`, or null if the setting takes that name without an entry. Throws bad input
// for a name that the setting does not take.
const Choice* find_choice(const Choices& choices, const std::string& flag, const std::string& name);

}  // namespace lockstep
