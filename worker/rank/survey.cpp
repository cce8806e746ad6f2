#include "worker/rank/survey.h"

#include <algorithm>
#include <numeric>

namespace lockstep {
namespace {

constexpr int kChildren = 16;
constexpr int kMostAtOnce = 64;

// Returns rank 0, and other ranks spread evenly up to the one below `rank`.
std::vector<int> some_below(int rank) {
  std::vector<int> lower(std::min(rank, kMostAtOnce));
  for (std::size_t i = 1; i < lower.size(); ++i)
    lower[i] = static_cast<int>(i * (rank - 1) / (lower.size() - 1));
  return lower;
}

Survey find_lower_rank(int rank, const AskRanks& ask) {
  for (const std::vector<int>& asked : {std::vector{(rank - 1) / kChildren}, some_below(rank)}) {
    for (const auto& status : ask(asked)) {
      if (status) return {.lower = status};
    }
  }
  return {.silent = 0};
}

Survey ask_everyone(int ranks, const AskRanks& ask) {
  Survey survey;
  for (int first = 1; first < ranks; first += kMostAtOnce) {
    std::vector<int> asked(std::min(kMostAtOnce, ranks - first));
    std::iota(asked.begin(), asked.end(), first);
    auto statuses = ask(asked);
    const auto answered = [](const auto& status) { return status.has_value(); };
    if (!std::ranges::all_of(statuses, answered)) statuses = ask(asked);  // A packet may have been lost.
    for (int rank = first; const auto& status : statuses) {
      if (!status) return {.silent = rank};
      survey.others.push_back(*status);
      ++rank;
    }
  }
  return survey;
}

}  // namespace

Survey survey_job(int rank, int ranks, const AskRanks& ask) {
  return rank > 0 ? find_lower_rank(rank, ask) : ask_everyone(ranks, ask);
}

}  // namespace lockstep
