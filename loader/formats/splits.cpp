#include "loader/formats/splits.h"

#include <fmt/ranges.h>
#include <glob.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "base/text.h"

namespace lockstep {
namespace {

using ByPart = std::map<std::optional<Part>, std::vector<SplitFile>>;

// Adds `file` if it has one of the extensions. Unless `part` is given, the file's name decides the part.
void consider(const fs::path& file, std::optional<Part> part, Extensions extensions, ByPart& found) {
  std::string name = to_lower(file.filename().string());
  const auto* extension =
      std::ranges::find_if(extensions, [&](std::string_view end) { return name.ends_with(end); });
  // Text may have its split for an extension, as in CoNLL-2003's eng.train.
  const bool is_text =
      std::ranges::count(extensions, ".txt") > 0 && part_named(name.substr(name.rfind('.') + 1));
  if (extension == extensions.end() && !is_text) return;
  if (extension != extensions.end()) name.resize(name.size() - extension->size());
  auto words = split(name, "_-. ");
  const auto word =
      std::ranges::find_if(words, [](const std::string& text) { return part_named(text).has_value(); });
  if (word != words.end()) {
    if (!part) part = part_named(*word);
    words.erase(word);
  }
  found[part].push_back({file, fmt::format("{}", fmt::join(words, "_"))});
}

void consider_all(const fs::path& path, std::optional<Part> part, Extensions extensions, ByPart& found) {
  if (!fs::is_directory(path)) return consider(path, part, extensions, found);
  for (const std::string& file : list_folder(path).files) consider(path / file, part, extensions, found);
}

ByPart files_by_name(const fs::path& path, Extensions extensions) {
  ByPart found;
  if (fs::is_regular_file(path)) consider(path, Part::kTrain, extensions, found);
  if (!fs::is_directory(path)) return found;
  consider_all(path, std::nullopt, extensions, found);
  for (const std::string& child : list_folder(path).folders) {
    if (part_named(child)) consider_all(path / child, part_named(child), extensions, found);
  }
  return found;
}

ByPart files_by_part(const fs::path& path, Extensions extensions, const ReadOptions& read_options) {
  ByPart found = files_by_name(path, extensions);
  ByPart named;
  for (const auto& [split, part] :
       {std::pair(Split::kTrain, Part::kTrain), {Split::kEval, Part::kValidation}}) {
    for (const fs::path& entry : named_paths(path, split, read_options))
      consider_all(entry, part, extensions, named);
  }
  std::set<fs::path> taken;
  for (const SplitFile& file : named | std::views::values | std::views::join)
    taken.insert(file.path.lexically_normal());
  for (auto& [part, files] : found) {
    const bool replaced =
        !read_options.files(part.value_or(Part::kTrain) == Part::kTrain ? Split::kTrain : Split::kEval)
             .empty();
    std::erase_if(files, [&](const SplitFile& file) {
      return replaced || taken.contains(file.path.lexically_normal());
    });
  }
  for (auto& [part, files] : named) found[part] = std::move(files);
  return found;
}

}  // namespace

std::optional<Part> part_named(std::string_view word) {
  const std::string name = to_lower(word);
  if (name == "train" || name == "training") return Part::kTrain;
  if (name == "val" || name == "valid" || name == "validation" || name == "eval" || name == "dev" ||
      name == "testa")
    return Part::kValidation;
  if (name == "test" || name == "testing" || name == "testb") return Part::kTest;
  return std::nullopt;
}

std::vector<SplitFile> files_of(const fs::path& path, Part part, Extensions extensions,
                                const ReadOptions& read_options) {
  return files_by_part(path, extensions, read_options)[part];
}

std::vector<SplitFile> files_of(const fs::path& path, Split split, Extensions extensions,
                                const ReadOptions& read_options) {
  ByPart found = files_by_part(path, extensions, read_options);
  if (split == Split::kTrain) return found[Part::kTrain];
  return found[found[Part::kValidation].empty() ? Part::kTest : Part::kValidation];
}

std::vector<SplitFile> unnamed_files(const fs::path& folder, Extensions extensions,
                                     const ReadOptions& read_options) {
  return files_by_part(folder, extensions, read_options)[std::nullopt];
}

void check_left_out(const fs::path& folder, Extensions extensions, const ReadOptions& read_options,
                    const std::function<bool(const fs::path&)>& looks_like_data) {
  if (!read_options.train_files.empty() || !fs::is_directory(folder)) return;
  ByPart found{{std::nullopt, unnamed_files(folder, extensions, read_options)}};
  for (const std::string& child : list_folder(folder).folders) {
    if (!part_named(child) && to_lower(child).starts_with("train"))
      consider_all(folder / child, std::nullopt, extensions, found);
  }
  for (const SplitFile& file : found | std::views::values | std::views::join) {
    if (looks_like_data(file.path)) return read_options.ambiguous(left_out(file.path));
  }
}

Error left_out(const fs::path& path) {
  return bad_input(
      "{} looks like data, but would be left out; name the training data, with or without it, in "
      "--train_files",
      path.string());
}

std::vector<fs::path> named_paths(const fs::path& path, Split split, const ReadOptions& read_options) {
  const fs::path folder = fs::is_directory(path) ? path : path.parent_path();
  std::string escaped;  // The folder's name must not be taken for a pattern.
  for (const char c : folder.string()) escaped += c == '/' ? "/" : std::string{'\\', c};
  std::vector<fs::path> paths;
  for (const std::string& pattern : read_options.files(split)) {
    glob_t matched{};
    if (fs::exists(folder / pattern)) {
      paths.push_back(folder / pattern);
    } else if (::glob((fs::path(escaped) / pattern).c_str(), 0, nullptr, &matched) == 0) {
      paths.insert(paths.end(), matched.gl_pathv, matched.gl_pathv + matched.gl_pathc);
      ::globfree(&matched);
    } else {
      throw bad_input("--{}_files: '{}' matches nothing in {}", split == Split::kTrain ? "train" : "eval",
                      pattern, folder.string());
    }
  }
  return paths;
}

void require_named_files_read(const fs::path& path, Split split, const ReadOptions& read_options) {
  for (const fs::path& named : named_paths(path, split, read_options)) {
    if (fs::is_regular_file(named) && !read_options.summary->paths.contains(named))
      throw bad_input("--{}_files names {}, which is not data of the same kind as {}",
                      split == Split::kTrain ? "train" : "eval", named.string(),
                      read_options.summary->origins[split]);
  }
}

void require_data(const fs::path& path) {
  if (!fs::exists(path)) throw bad_input("{} does not exist; pass --datadir or --fake_data", path.string());
}

std::optional<fs::path> folder_of(const fs::path& folder, Split split) {
  std::map<Part, std::optional<fs::path>> found;
  for (const std::string& child : list_folder(folder).folders) {
    if (const auto part = part_named(child)) found.try_emplace(*part, folder / child);
  }
  if (split == Split::kTrain) return found[Part::kTrain];
  return found[found.contains(Part::kValidation) ? Part::kValidation : Part::kTest];
}

NoEvaluationData no_evaluation_data(const fs::path& path) {
  return NoEvaluationData(
      bad_input("{} has neither val nor test data with labels; name some in --eval_files, or pass "
                "--validation_fraction 0.1 or --mode train",
                path.string()));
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
