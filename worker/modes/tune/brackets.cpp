#include "worker/modes/tune/brackets.h"

#include "base/error.h"
#include "loader/sample_order.h"

namespace lockstep {
namespace {

constexpr std::int64_t kMaxTrials = 100'000;

}  // namespace

std::vector<Bracket> plan_search(const TrainerConfig& config) {
  const std::int64_t most = config.num_epochs();
  if (config.search() == "random") return {{{config.trials(), most}}};

  std::vector<std::int64_t> powers{1};
  while (powers.back() * config.eta() <= most) powers.push_back(powers.back() * config.eta());
  if (powers.back() > kMaxTrials)
    throw bad_input("--num_epochs {} would make over {} trials", most, kMaxTrials);
  std::vector<Bracket> brackets;
  for (std::int64_t halvings = std::ssize(powers) - 1; halvings >= config.skip_last(); --halvings) {
    const std::int64_t trials = divide_up(std::ssize(powers) * powers[halvings], halvings + 1);
    Bracket& bracket = brackets.emplace_back();
    for (std::int64_t round = 0; round <= halvings - config.skip_last(); ++round) {
      const std::int64_t divisor = powers[halvings - round];
      bracket.push_back({trials / powers[round], (most + (divisor / 2)) / divisor});
    }
  }
  if (brackets.empty())
    throw bad_input("--skip_last {} leaves no round with --num_epochs {}", config.skip_last(), most);
  return brackets;
}

}  // namespace lockstep
