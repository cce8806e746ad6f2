#pragma once

#include <initializer_list>
#include <optional>

#include "base/error.h"
#include "base/files.h"
#include "loader/dataset.h"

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

// The files with one of `extensions` that are in the split's folder, or have its word in their name.
// Sorted; empty when there are none.
std::vector<SplitFile> files_of(const fs::path& folder, Split split,
                                std::initializer_list<std::string_view> extensions);

// The same for text, where `path` may also be the one training file. Corpora are often passed around without
// their training part; validation data then takes its place, with a warning. Throws bad input if there are
// none.
std::vector<fs::path> text_files_of(const fs::path& path, Split split,
                                    std::initializer_list<std::string_view> extensions);

std::optional<fs::path> folder_of(const fs::path& folder, Split split);

// Throws bad input, with the remedies, unless it exists.
void require_data(const fs::path& path);
Error no_evaluation_data(const fs::path& path);

struct Listing {
  std::vector<std::string> folders;
  std::vector<std::string> files;
};

// Sorted, and without what operating systems and editors leave behind.
Listing list_folder(const fs::path& folder);

}  // namespace lockstep
