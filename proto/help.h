#pragma once

#include <string>

#include "proto/choices.h"

namespace lockstep {

// Returns the text of --help, or with `all`, of --help_all.
std::string help_text(bool all, const Choices& choices);

// Returns the tables of docs/configuration.md.
std::string reference_markdown(const Choices& choices);

}  // namespace lockstep
