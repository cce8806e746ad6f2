#include "job/run_folder.h"

#include <fmt/format.h>

namespace lockstep {

fs::path RunFolder::start(int number) const { return root / "starts" / fmt::format("{:04}.json", number); }

std::vector<fs::path> weight_folders(const fs::path& folder) {
  const fs::path latest = RunFolder{folder}.latest_export();
  return {folder, folder / latest.filename(), latest};
}

}  // namespace lockstep
