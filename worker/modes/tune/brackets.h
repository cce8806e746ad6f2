#pragma once

#include <vector>

#include "proto/config.pb.h"

namespace lockstep {

// In a Rung, the best `trials` of the round before train until they have had `epochs` in all.
struct Rung {
  std::int64_t trials;
  std::int64_t epochs;
};

// A bracket's first round draws new trials.
using Bracket = std::vector<Rung>;

// Returns Hyperband's brackets (Li et al., 2018), or for a random search one bracket of one round.
std::vector<Bracket> plan_search(const TrainerConfig& config);

}  // namespace lockstep
