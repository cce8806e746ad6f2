#pragma once

#include <functional>
#include <initializer_list>
#include <optional>

#include "base/error.h"
#include "base/files.h"
#include "loader/dataset.h"
#include "loader/read_options.h"

// How the names of files and folders say which split they belong to.
namespace lockstep {

// Validation data is preferred to test data, when there are both.
enum class Part : std::uint8_t { kTrain, kValidation, kTest };

// "train", "Val", "validation", "test" and the like.
std::optional<Part> part_named(std::string_view word);

struct SplitFile {
  fs::path path;
  std::string name;  // the stem in lower case, without the split's word: "x" for X_train.npy
};

using Extensions = std::initializer_list<std::string_view>;

// The files with one of `extensions` that the reading names for the split, or else that are in the split's
// folder or have its word in their name. A `path` that is a file is for training. Sorted; may be empty.
std::vector<SplitFile> files_of(const fs::path& path, Split split, Extensions extensions,
                                const ReadOptions& read_options = {});
std::vector<SplitFile> files_of(const fs::path& path, Part part, Extensions extensions,
                                const ReadOptions& read_options);

// The files with one of `extensions` that belong to no split. None if the reading names the training files.
std::vector<SplitFile> unnamed_files(const fs::path& folder, Extensions extensions,
                                     const ReadOptions& read_options);

// Raises a doubt about the first such file that `looks_like_data`, and about a folder such as train2/ that
// has files of that kind.
void check_left_out(const fs::path& folder, Extensions extensions, const ReadOptions& read_options,
                    const std::function<bool(const fs::path&)>& looks_like_data);
Error left_out(const fs::path& path);

// Throws bad input for a file that the reading names for the split, and that no reader has found.
void require_named_files_read(const fs::path& path, Split split, const ReadOptions& read_options);

// The files and folders that the reading names for the split. Throws bad input for a pattern that matches
// none.
std::vector<fs::path> named_paths(const fs::path& path, Split split, const ReadOptions& read_options);

std::optional<fs::path> folder_of(const fs::path& folder, Split split);

// Throws bad input, with the remedies, unless it exists.
void require_data(const fs::path& path);
class NoEvaluationData : public Error {
 public:
  explicit NoEvaluationData(const Error& error) : Error(error) {}
};
NoEvaluationData no_evaluation_data(const fs::path& path);

struct Listing {
  std::vector<std::string> folders;
  std::vector<std::string> files;
};

// Sorted, and without what operating systems and editors leave behind.
Listing list_folder(const fs::path& folder);

}  // namespace lockstep
