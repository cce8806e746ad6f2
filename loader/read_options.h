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

// How a model's outputs are numbered.
struct Classes {
  std::int64_t count = 0;          // 0 if that is not known
  std::vector<std::string> names;  // empty if the labels are the numbers
  bool multi_label = false;
};

// What the readers understood, for the start log and for the check that no setting went unread.
struct DataSummary {
  std::map<Split, std::string> origins;  // "train.csv, with labels in 'breed'"
  std::set<fs::path> paths;              // the files and folders that they read from
  std::set<std::string> settings;        // that had a say
  std::optional<Classes> classes;        // of the training split, once it has been read
  bool may_leave_coordinates = false;    // Images move, and a target of several numbers does not.

  // By folder, so that each is walked once.
  std::map<fs::path, std::shared_ptr<ImageFinder>> finders;
  std::map<fs::path, bool> sorted_into_classes;
};

// What the user has said about the meaning of the data. Where a member is empty, the data must prove it.
struct ReadOptions {
  enum class LabelKind : std::uint8_t { kAuto, kNames, kNumbers };

  std::vector<std::string> train_files;  // patterns, within the data's folder
  std::vector<std::string> eval_files;
  std::string path_column;
  std::vector<std::string> label_columns;
  fs::path image_dir;
  LabelKind label_kind = LabelKind::kAuto;
  std::vector<std::string> skip_labels;
  std::string token_dtype;
  std::int64_t token_header = -1;
  std::int64_t word_column = 0;

  bool resumes = false;         // a run that has trained on this data already
  bool evaluates_only = false;  // so data that has no splits is all for evaluation
  bool predicts = false;        // so labels may be missing, and mean nothing
  std::shared_ptr<DataSummary> summary = std::make_shared<DataSummary>();

  const std::vector<std::string>& files(Split split) const {
    return split == Split::kTrain ? train_files : eval_files;
  }

  // The data could mean two things, and `question` names the flags that settle it. Throws bad input, unless
  // the run resumes: it then warns, and the caller keeps to the guess that the run began with.
  void ambiguous(const Error& question) const;
  // Records settings, separated by spaces, that the data at hand gives an effect.
  void mark_used(std::string_view settings) const;
  // Records where a split comes from. `detail` follows the names.
  void found(Split split, const std::vector<fs::path>& paths, std::string_view detail = "") const;
};

}  // namespace lockstep
