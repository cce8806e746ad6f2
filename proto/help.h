#pragma once

#include <string>

namespace lockstep {

// --help, and with `all` --help_all.
std::string help_text(bool all);

// The tables of docs/configuration.md.
std::string reference_markdown();

}  // namespace lockstep
