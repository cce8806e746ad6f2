#include "loader/text/files.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/log.h"
#include "base/names.h"
#include "base/text.h"

namespace lockstep {
namespace {

// Files with these names lie beside a corpus, but are not part of it.
constexpr std::string_view kSideFiles =
    "*readme* *licen[cs]e* *copying* *changelog* *citation* *contributing* *notes* *requirements* *vocab* "
    "*merges* "
    "*tokenizer* *model* *meta* *stats* labels.* tags.* classes.* words.*";

bool has_any_extension(const fs::path& file, Extensions extensions) {
  return std::ranges::count(extensions, to_lower(file.extension().string())) > 0;
}

double total_bytes(const std::vector<SplitFile>& files) {
  double bytes = 0;
  for (const SplitFile& file : files) bytes += static_cast<double>(fs::file_size(file.path));
  return bytes;
}

class TextFolder {
 public:
  TextFolder(const fs::path& path, Extensions extensions, Extensions preferred,
             const ReadOptions& read_options)
      : path_(path), extensions_(extensions), preferred_(preferred), read_options_(read_options) {}

  std::vector<SplitFile> files(Part part) const {
    const bool any_name = !fs::is_directory(path_) ||
                          !read_options_.files(part == Part::kTrain ? Split::kTrain : Split::kEval).empty();
    std::vector<SplitFile> found = any_name ? files_of(path_, part, {""}, read_options_)
                                            : files_of(path_, part, extensions_, read_options_);
    if (std::ranges::any_of(found, [&](const SplitFile& file) { return is_preferred(file.path); }))
      std::erase_if(found, [&](const SplitFile& file) { return !is_preferred(file.path); });
    return found;
  }

  void check_others(const std::vector<SplitFile>& training) const {
    const double all = total_bytes(files(Part::kTrain)) + total_bytes(files(Part::kValidation)) +
                       total_bytes(files(Part::kTest));
    const double training_bytes = total_bytes(training);
    check_left_out(path_, extensions_, read_options_, [&](const fs::path& file) {
      const std::string name = to_lower(file.filename().string());
      const auto bytes = static_cast<double>(fs::file_size(file));
      const bool is_source = !is_preferred(file) && is_preferred(training.front().path);
      const bool is_the_splits_joined =
          std::abs(bytes - all) < 0.01 * all && name.find("train") == std::string::npos;
      const auto is_side_file = [&](const std::string& pattern) { return matches(name, pattern); };
      if (is_source || is_the_splits_joined || std::ranges::any_of(split(kSideFiles, " "), is_side_file))
        return false;
      return !name.ends_with(".txt") || name.find("train") != std::string::npos ||
             bytes > 0.1 * training_bytes;
    });
  }

 private:
  bool is_preferred(const fs::path& file) const { return has_any_extension(file, preferred_); }

  const fs::path& path_;
  Extensions extensions_;
  Extensions preferred_;
  const ReadOptions& read_options_;
};

}  // namespace

std::vector<fs::path> text_files_of(const fs::path& path, Split split, Extensions extensions,
                                    Extensions preferred, const ReadOptions& read_options) {
  require_data(path);
  read_options.mark_used("train_files eval_files");
  const TextFolder folder(path, extensions, preferred, read_options);
  std::vector<SplitFile> training = folder.files(Part::kTrain);
  std::vector<SplitFile> evaluation = folder.files(Part::kValidation);
  const std::vector<SplitFile> test = folder.files(Part::kTest);
  const bool stands_in = training.empty() && !evaluation.empty() && !test.empty();
  if (stands_in) training = std::exchange(evaluation, {});
  if (evaluation.empty()) evaluation = test;
  if (evaluation.empty() && read_options.evaluates_only && !fs::is_directory(path)) evaluation = training;
  if (split == Split::kTrain && !training.empty()) folder.check_others(training);

  std::vector<fs::path> paths;
  std::ranges::transform(split == Split::kTrain ? training : evaluation, std::back_inserter(paths),
                         &SplitFile::path);
  if (paths.empty() && split == Split::kEval) throw no_evaluation_data(path);
  if (paths.empty()) {
    throw bad_input(
        "{} holds no training file: expected 'train' in its name, and one of the endings {}; or name it in "
        "--train_files",
        path.string(), fmt::join(extensions, " "));
  }
  if (stands_in && split == Split::kEval) {
    log::info("{} has no training file, so {} stands in for it, and {} is held out", path.string(),
              training[0].path.filename().string(), paths[0].filename().string());
  }
  read_options.found(split, paths);
  return paths;
}

}  // namespace lockstep
