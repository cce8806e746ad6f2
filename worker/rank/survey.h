#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "proto/control.pb.h"

namespace lockstep {

// Asks these ranks for their status in parallel. An answer is empty if none came in time.
using AskRanks = std::function<std::vector<std::optional<RankStatus>>(std::span<const int> ranks)>;

// A survey is what a stalled rank finds out about the others. At most one of the three fields is set.
struct Survey {
  std::optional<RankStatus> lower;  // This lower rank is alive, so the diagnosis is left to it.
  std::optional<int> silent;        // This is the first rank that does not answer.
  std::vector<RankStatus> others;   // If all ranks answer, these are all but the one that asked.
};

// Only the lowest live rank asks all the others. The rest ask one rank each, along a tree, since a server
// that a whole job asked at once would drop requests and be taken for dead. The survey ends at the first
// ranks that are silent twice, so its time does not grow with the number of lost ranks.
Survey survey_job(int rank, int ranks, const AskRanks& ask);

}  // namespace lockstep
