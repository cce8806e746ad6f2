#pragma once

#include <set>

#include "base/error.h"
#include "proto/layers.h"

// A setting that the user chooses must have an effect, or else it is refused. Three things say which settings
// have one: the registry's entries list the settings that they read, the data's readers mark the settings
// that they have used, and the rules in effects.cpp list the settings that others switch off.
namespace lockstep {

// Refuses what the configuration alone shows to have no effect. `preset` is the configuration before the
// user's layers.
void refuse_settings_without_effect(const Configuration& configuration, const Config& preset);

// Returns an error for each setting that turns out to have no effect once the model and the data are open.
// The readers have `used` those settings on the data that `origin` describes. A task that reads its data by
// itself marks none.
std::vector<Error> find_settings_without_effect(const Configuration& configuration,
                                                const std::set<std::string>& used, const std::string& origin);

}  // namespace lockstep
