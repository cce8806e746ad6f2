#include "worker/data/vocabulary_files.h"

#include "base/text.h"
#include "job/manifest.h"

namespace lockstep {

std::optional<Vocabulary> find_vocabulary(const VocabularySources& sources, const std::string& name) {
  const auto read = [&](const fs::path& file) {
    return Vocabulary::parse(read_text_file(file, sources.encoding, kMaxTextBytes), file.string());
  };
  if (name == kWordsFile && !sources.vocab_file.empty()) return read(sources.vocab_file);
  const fs::path exported = sources.run.latest_export() / name;
  const bool resumes = !checkpoints_in(sources.run.root).empty() && fs::exists(exported);
  if (resumes && (sources.init_checkpoint.empty() || sources.trains)) return read(exported);
  if (sources.init_checkpoint.empty()) return std::nullopt;

  const fs::path given = fs::absolute(sources.init_checkpoint);
  const fs::path folder = fs::is_directory(given) ? given : given.parent_path();
  std::vector<fs::path> places = weight_folders(folder);
  // A checkpoint holds no assets, but its run's export does.
  if (fs::exists(folder / kManifestFile)) places.push_back(RunFolder{folder / ".." / ".."}.latest_export());
  for (const fs::path& place : places) {
    if (fs::exists(place / name)) return read(place / name);
  }
  return std::nullopt;
}

}  // namespace lockstep
