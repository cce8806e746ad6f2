#pragma once

#include_next "proto/command_line.h"
#include "worker/trainer/trainer.h"

namespace lockstep {

inline CommandLine parse_command_line(std::vector<std::string> arguments) {
  return parse_command_line(std::move(arguments), built_ins().choices());
}

}  // namespace lockstep
