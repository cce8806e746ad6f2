#pragma once

#include "proto/layers.h"

namespace lockstep {

// Fills in the settings whose defaults depend on others, and refuses combinations that can't work or that
// would leave a setting without effect. `preset` is the configuration before the user's layers.
void complete_and_validate(Configuration& configuration, const Config& preset);

// Returns whether --model names a file rather than a built-in model.
inline bool names_a_file(std::string_view model) {
  return model.find_first_of("./") != std::string_view::npos && !model.ends_with('.');
}

}  // namespace lockstep
