#include "loader/reading.h"

#include "base/log.h"
#include "base/text.h"

namespace lockstep {

void Reading::doubt(const Error& question) const {
  if (!resumes) throw Error(question);
  log::warn("{}; this run goes on as it began", question.what());
}

void Reading::takes(std::string_view settings) const {
  for (const std::string& setting : split(settings, " ")) findings->settings.insert(setting);
}

void Reading::found(Split split, const std::vector<fs::path>& paths, std::string_view detail) const {
  findings->paths.insert(paths.begin(), paths.end());
  findings->origins[split] = some_of({paths.begin(), paths.end()}, 3).append(detail);
}

}  // namespace lockstep
