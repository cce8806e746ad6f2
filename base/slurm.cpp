#include "base/slurm.h"

#include "base/text.h"

namespace lockstep {

std::vector<int> counts_by_node(std::string_view text) {
  constexpr int kMostNodes = 1 << 20;
  std::vector<int> counts;
  for (const std::string& run : split(text, ",")) {
    const std::vector<std::string> numbers = split(run, "(x)");
    if (numbers.empty() || numbers.size() > 2) return {};
    const int count = parse_number<int>(numbers.front()).value_or(-1);
    const int nodes = numbers.size() == 1 ? 1 : parse_number<int>(numbers.back()).value_or(0);
    if (count < 0 || nodes < 1 || nodes > kMostNodes - std::ssize(counts)) return {};
    counts.insert(counts.end(), nodes, count);
  }
  return counts;
}

}  // namespace lockstep
