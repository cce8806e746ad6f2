#include "loader/read_options.h"

#include "base/log.h"
#include "base/text.h"

namespace lockstep {

void ReadOptions::ambiguous(const Error& question) const {
  if (!keeps_guesses) throw Error(question);
  log::warn("{}; this run goes on as it began", question.what());
}

void ReadOptions::mark_used(std::string_view settings) const {
  for (const std::string& setting : split(settings, " ")) summary->settings.insert(setting);
}

void ReadOptions::found(Split split, const std::vector<fs::path>& paths, std::string_view detail) const {
  summary->paths.insert(paths.begin(), paths.end());
  summary->origins[split] = some_of({paths.begin(), paths.end()}, 3).append(detail);
}

}  // namespace lockstep
