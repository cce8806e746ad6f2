#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace lockstep {

struct Configuration;

// One value of a setting whose values are a registry's entries, such as --optimizer.
struct Choice {
  std::string name;
  std::string summary;
  // Separated by spaces. A setting that any value lists is refused with the values that don't.
  std::string settings;
  // Throws bad input for a configuration that this value can't run with. May be empty.
  std::function<void(const Configuration&)> check;
  // What it makes of settings that the user leaves out, as in --params_override: "momentum=0.95".
  std::string defaults;
};

// By flag. A setting that is missing here takes any value. So does one that is not `registered`: its
// entries only settle the spelling.
using Choices = std::map<std::string, std::vector<Choice>>;

std::vector<std::string> names_of(const std::vector<Choice>& values);

// Null if `flag` is not in `choices`. Throws bad input for a name that it does not have.
const Choice* find_choice(const Choices& choices, const std::string& flag, const std::string& name);

}  // namespace lockstep
