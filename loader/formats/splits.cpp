#include "loader/formats/splits.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "base/log.h"
#include "base/text.h"

namespace lockstep {
namespace {

template <typename Found>
Found pick(std::map<Part, Found> found, Split split) {
  if (split == Split::kTrain) return found[Part::kTrain];
  return found[found.contains(Part::kValidation) ? Part::kValidation : Part::kTest];
}

std::map<Part, std::vector<SplitFile>> files_by_part(const fs::path& folder,
                                                     std::initializer_list<std::string_view> extensions) {
  if (!fs::is_directory(folder)) return {};
  std::map<Part, std::vector<SplitFile>> found;
  const auto consider = [&](const fs::path& file, std::optional<Part> part) {
    const std::string name = to_lower(file.filename().string());
    const auto* extension =
        std::ranges::find_if(extensions, [&](std::string_view end) { return name.ends_with(end); });
    if (extension == extensions.end()) return;
    auto words = lockstep::split(name.substr(0, name.size() - extension->size()), "_-. ");
    const auto word =
        std::ranges::find_if(words, [](const std::string& text) { return part_named(text).has_value(); });
    if (word != words.end()) {
      if (!part) part = part_named(*word);
      words.erase(word);
    }
    if (part) found[*part].push_back({file, fmt::format("{}", fmt::join(words, "_"))});
  };
  const Listing listing = list_folder(folder);
  for (const std::string& file : listing.files) consider(folder / file, std::nullopt);
  for (const std::string& child : listing.folders) {
    if (!part_named(child)) continue;
    for (const std::string& file : list_folder(folder / child).files)
      consider(folder / child / file, part_named(child));
  }
  return found;
}

}  // namespace

std::optional<Part> part_named(std::string_view word) {
  const std::string name = to_lower(word);
  if (name == "train" || name == "training") return Part::kTrain;
  if (name == "val" || name == "valid" || name == "validation" || name == "eval" || name == "dev")
    return Part::kValidation;
  if (name == "test" || name == "testing") return Part::kTest;
  return std::nullopt;
}

std::vector<SplitFile> files_of(const fs::path& folder, Split split,
                                std::initializer_list<std::string_view> extensions) {
  return pick(files_by_part(folder, extensions), split);
}

std::vector<fs::path> text_files_of(const fs::path& path, Split split,
                                    std::initializer_list<std::string_view> extensions) {
  require_data(path);
  auto found = files_by_part(path, extensions);
  if (!fs::is_directory(path)) found[Part::kTrain] = {{path}};
  if (!found.contains(Part::kTrain) && found.size() == 2) {
    found[Part::kTrain] = found.extract(Part::kValidation).mapped();
    if (split == Split::kEval) {
      log::info("{} has no training file, so {} stands in for it, and {} is held out", path.string(),
                found[Part::kTrain][0].path.filename().string(),
                found[Part::kTest][0].path.filename().string());
    }
  }
  std::vector<fs::path> paths;
  std::ranges::transform(pick(std::move(found), split), std::back_inserter(paths), &SplitFile::path);
  if (!paths.empty()) return paths;
  if (split == Split::kEval) throw no_evaluation_data(path);
  throw bad_input("{} holds no training file: expected 'train' in its name, and one of the endings {}",
                  path.string(), fmt::join(extensions, " "));
}

void require_data(const fs::path& path) {
  if (!fs::exists(path)) throw bad_input("{} does not exist; pass --datadir or --fake_data", path.string());
}

std::optional<fs::path> folder_of(const fs::path& folder, Split split) {
  std::map<Part, std::optional<fs::path>> found;
  for (const std::string& child : list_folder(folder).folders) {
    if (const auto part = part_named(child)) found.try_emplace(*part, folder / child);
  }
  return pick(std::move(found), split);
}

Error no_evaluation_data(const fs::path& path) {
  return bad_input(
      "{} has neither val nor test data; add some, or pass --validation_fraction 0.1 or --mode train",
      path.string());
}

Listing list_folder(const fs::path& folder) {
  Listing listing;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    std::string name = entry.path().filename().string();
    if (name.starts_with('.') || name.starts_with("~$") || name == "__MACOSX" || name == "@eaDir") continue;
    (entry.is_directory() ? listing.folders : listing.files).push_back(std::move(name));
  }
  std::ranges::sort(listing.folders);
  std::ranges::sort(listing.files);
  return listing;
}

}  // namespace lockstep
