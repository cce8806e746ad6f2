#pragma once

#include "loader/read_options.h"
#include "proto/layers.h"

namespace lockstep {

// Raises a doubt about a setting that the user chose and that has no effect, given the data that has been
// read and the other settings' values. Unlike validation, this lets a run that has begun with it go on.
void check_idle_settings(const Configuration& configuration, const ReadOptions& read_options);

}  // namespace lockstep
