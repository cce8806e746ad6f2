#pragma once

#include <functional>
#include <initializer_list>
#include <optional>

#include "base/error.h"
#include "base/files.h"
#include "loader/dataset.h"
#include "loader/read_options.h"

// These functions work out from the names of files and folders which split they belong to.
namespace lockstep {

// Validation data is preferred to test data, when there are both.
enum class Part : std::uint8_t { kTrain, kValidation, kTest };

// Recognises "train", "Val", "validation", "test" and the like.
std::optional<Part> part_named(std::string_view word);

struct SplitFile {
  fs::path path;
  std::string name;  // This is the lower-case stem without the split's word: "x" for X_train.npy.
};

using Extensions = std::initializer_list<std::string_view>;

// Returns the files with one of `extensions` that `read_options` names for the split, or else those in its
// folder or with its word in their name, sorted. There may be none. A `path` that is a file is for training.
std::vector<SplitFile> files_of(const fs::path& path, Split split, Extensions extensions,
                                const ReadOptions& read_options = {});
std::vector<SplitFile> files_of(const fs::path& path, Part part, Extensions extensions,
                                const ReadOptions& read_options);

// Returns the files with `extensions` that are in no split, or none if `read_options` names training files.
std::vector<SplitFile> unnamed_files(const fs::path& folder, Extensions extensions,
                                     const ReadOptions& read_options);

// Reports as ambiguous the first file that `looks_like_data`, among those that belong to no split or are in a
// folder such as train2/.
void check_left_out(const fs::path& folder, Extensions extensions, const ReadOptions& read_options,
                    const std::function<bool(const fs::path&)>& looks_like_data);
Error left_out(const fs::path& path);

// Throws bad input for a file that `read_options` names for the split, but that no reader has read.
void require_named_files_read(const fs::path& path, Split split, const ReadOptions& read_options);

// Returns the files and folders that `read_options` names for the split. Throws bad input for a pattern that
// matches nothing.
std::vector<fs::path> named_paths(const fs::path& path, Split split, const ReadOptions& read_options);

std::optional<fs::path> folder_of(const fs::path& folder, Split split);

// Throws bad input, with the remedies, unless `path` exists.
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

// Lists a folder in sorted order, without what operating systems and editors leave behind.
Listing list_folder(const fs::path& folder);

}  // namespace lockstep
