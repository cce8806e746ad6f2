#pragma once

#include <string>
#include <vector>

namespace lockstep {

// Returns whether `word` is status, logs, checkpoint, stop, resize, profile or report.
bool is_client_command(const std::string& word);

// `arguments` start with the command. Returns the exit code.
int run_client(std::vector<std::string> arguments);

}  // namespace lockstep
