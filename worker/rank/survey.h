#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "proto/control.pb.h"

namespace lockstep {

// Asks these ranks side by side. An answer is empty if none came in time.
using AskRanks = std::function<std::vector<std::optional<RankStatus>>(std::span<const int> ranks)>;

// What a stalled rank finds out. At most one of the three is set.
struct Survey {
  std::optional<RankStatus> lower;  // a lower rank that is alive, and so has the verdict
  std::optional<int> silent;        // the first rank that does not answer
  std::vector<RankStatus> others;   // otherwise, all ranks but the one that asked
};

// Only the lowest live rank asks all the others. The rest ask one rank each, along a tree, since a server
// that a whole job asked at once would drop some, and be taken for dead. It ends at the first ranks that
// are silent twice, so its time does not grow with the number that are lost.
Survey survey_job(int rank, int ranks, const AskRanks& ask);

}  // namespace lockstep
