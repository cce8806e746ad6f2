#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "proto/layers.h"

namespace lockstep {

// The launcher gives these two settings as variables, because it can launch any program.
constexpr const char* kBasePortVariable = "LOCKSTEP_BASE_PORT";
constexpr const char* kInterfaceVariable = "LOCKSTEP_NETWORK_INTERFACE";

struct CommandLine {
  enum class Action : std::uint8_t { kRun, kHelp, kHelpAll, kReference, kList, kVersion, kPrintConfig };

  Action action = Action::kRun;
  Configuration configuration;  // Only kRun and kPrintConfig have a configuration.
};

// Parses the trainer's arguments, given without the program's name, and reads the files that they name.
CommandLine parse_command_line(std::vector<std::string> arguments, const Choices& choices);

}  // namespace lockstep
