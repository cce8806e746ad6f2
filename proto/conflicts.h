#pragma once

#include "proto/layers.h"

// All features combine, except the pairs in one table. Validation, the manual and a test all read it.
namespace lockstep {

// Throws bad input for the first conflicting pair of features that the configuration has.
void refuse_conflicts(const Configuration& configuration);

std::string conflicts_markdown();

}  // namespace lockstep
