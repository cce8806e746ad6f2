#include "worker/train/agreement.h"

#include <algorithm>

#include "base/text.h"
#include "collectives/exchange.h"

namespace lockstep {

void check_same_on_all_ranks(Communicator& host, const std::string& local) {
  const auto odd = odd_one_out(host, local);
  if (!odd) return;
  const auto theirs = split(odd->text, "\n");
  const auto usual = split(odd->usual_text, "\n");
  const auto [their_line, usual_line] = std::ranges::mismatch(theirs, usual);
  const auto shown = [](auto line, const auto& lines) { return line == lines.end() ? "nothing" : *line; };
  throw AgreedError(ExitCode::kBadInput,
                    fmt::format("rank {} on {} has {}, but rank {} has {}", odd->rank, odd->host,
                                shown(their_line, theirs), odd->usual_rank, shown(usual_line, usual)));
}

}  // namespace lockstep
