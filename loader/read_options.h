#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/files.h"
#include "loader/dataset.h"

namespace lockstep {

class ImageFinder;

// Classes says how a model's outputs are numbered.
struct Classes {
  std::int64_t count = 0;          // The count is 0 if it is not known.
  std::vector<std::string> names;  // There are no names if the labels are the numbers.
  bool multi_label = false;
};

// The readers note here what they understood, for the start log and for the check that no setting went
// unread.
struct DataSummary {
  std::map<Split, std::string> origins;  // For example, an origin reads "train.csv, with labels in 'breed'".
  std::set<fs::path> paths;              // The readers have read from these files and folders.
  std::set<std::string> settings;        // These settings have an effect on this data.
  std::optional<Classes> classes;        // These are the training split's classes, once it has been read.
  bool may_leave_coordinates = false;    // Augmentation moves images but not targets that may be coordinates.

  // These two caches are keyed by folder, so that each folder is walked once.
  std::map<fs::path, std::shared_ptr<ImageFinder>> finders;
  std::map<fs::path, bool> sorted_into_classes;
};

// ReadOptions holds what the user has said about the meaning of the data. Where an option is empty, the data
// itself must leave only one meaning.
struct ReadOptions {
  enum class LabelKind : std::uint8_t { kAuto, kNames, kNumbers };

  std::vector<std::string> train_files;  // These patterns are relative to the data's folder.
  std::vector<std::string> eval_files;
  std::string path_column;
  std::vector<std::string> label_columns;
  fs::path image_dir;
  LabelKind label_kind = LabelKind::kAuto;
  std::vector<std::string> skip_labels;
  std::string token_dtype;
  std::int64_t token_header = -1;
  std::int64_t word_column = 0;
  std::string encoding;

  bool keeps_guesses = false;   // A stored run has trained on this data, and may have guessed its meaning.
  bool evaluates_only = false;  // If true, data that has no splits is all for evaluation.
  bool predicts = false;        // If true, labels may be missing, and are ignored.
  std::shared_ptr<DataSummary> summary = std::make_shared<DataSummary>();

  const std::vector<std::string>& files(Split split) const {
    return split == Split::kTrain ? train_files : eval_files;
  }

  // Reports that the data could mean two things. `question` names the flags that settle it, and is thrown.
  // With `keeps_guesses` it is only a warning, and the caller goes on with the guess that the run began with.
  void ambiguous(const Error& question) const;
  // Records settings, separated by spaces, that have an effect on the data at hand.
  void mark_used(std::string_view settings) const;
  // Records where a split comes from. `detail` follows the names.
  void found(Split split, const std::vector<fs::path>& paths, std::string_view detail = "") const;
};

}  // namespace lockstep
