#pragma once

#include <string>

#include "proto/choices.h"

namespace lockstep {

// --help, and with `all` --help_all.
std::string help_text(bool all, const Choices& choices);

// The tables of docs/configuration.md.
std::string reference_markdown(const Choices& choices);

}  // namespace lockstep
