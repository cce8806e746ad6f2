#pragma once

#include <memory>
#include <optional>

#include "loader/columns.h"
#include "loader/image/image_files.h"
#include "loader/read_options.h"

namespace lockstep {

// What a task does with the targets.
enum class TargetUse : std::uint8_t { kClasses, kNumbers, kAsStored };

// What an imported model says of its targets.
struct ModelHints {
  std::int64_t outputs = 0;
  bool real_target = false;      // its own loss takes real numbers
  std::int64_t target_size = 1;  // and this many for each sample
};

struct DataRequest {
  fs::path path;
  Split split = Split::kTrain;
  std::int64_t classes = 0;  // 0 takes the data's own count
  TargetUse targets = TargetUse::kClasses;
  Decoding decoding;
  ReadOptions read_options;
  ModelHints model;
  // Evaluation data is numbered by these, the classes of the run that is evaluated; or else by the training
  // split's.
  std::optional<Classes> known;

  DataRequest for_split(Split other) const {
    DataRequest request = *this;
    request.split = other;
    return request;
  }
};

// One split: images, or arrays to pass on as they are.
struct StoredData {
  std::shared_ptr<const ImageSource> images;
  std::optional<Targets> targets;  // images always have them
  std::vector<Column> arrays;
  std::int64_t frames = 0;  // unless 0, a sample is a clip of this many consecutive images
};

// Recognises the format at `path`, or in the subfolder where its publisher's archive or torchvision puts
// it. `dataset` picks the subfolder when several sets share a folder.
StoredData open_data(DataRequest request, std::string_view dataset);

// From the findings, or else by reading the training split. Empty if there is no training data.
std::optional<Classes> training_classes(const DataRequest& request);

// Each format: whether the request's split is stored in it, and its reader.
bool holds_idx(const DataRequest& request);
StoredData read_idx(const DataRequest& request);

bool holds_cifar(const DataRequest& request);
StoredData read_cifar(const DataRequest& request);

bool holds_arrays(const DataRequest& request);
StoredData read_arrays(const DataRequest& request);

bool holds_shards(const DataRequest& request);
StoredData read_shards(const DataRequest& request);

bool holds_list(const DataRequest& request);
StoredData read_list(const DataRequest& request);

bool holds_class_folders(const DataRequest& request);
StoredData read_class_folders(const DataRequest& request);

// For a prediction only: image files, or folders that hold them directly.
bool holds_unsorted_images(const DataRequest& request);
StoredData read_unsorted_images(const DataRequest& request);

// Whether the training data lies in folders that are surely classes. Files of other formats beside them are
// then taken for data only if their names say so.
bool sorted_into_classes(const DataRequest& request);
// Whether there is a table that read_list() would explain the fault of.
bool holds_table(const DataRequest& request);
// A list beside the class folders whose labels are not those folders.
std::optional<fs::path> list_of_other_classes(const DataRequest& request);

// Images without labels, right in the folder or in its split's. Null if there are none.
std::unique_ptr<ImageSource> read_loose_images(const DataRequest& request);

// Lays out [train/]<class>/...: calls `add` with the split's folder and each class in it, which returns how
// many samples there are so far.
Targets walk_class_folders(const DataRequest& request,
                           const std::function<std::int64_t(const fs::path&, const std::string&)>& add);

// Video: a folder of frames or an .npy file for each clip, in class folders, or all clips in one array. Takes
// `frames` evenly from each; with 0, clips must be equally long.
StoredData read_clips(const DataRequest& request, std::int64_t frames);

// Throws bad input that names the file and the sample.
void check_label(std::int64_t label, std::int64_t classes, const fs::path& file, std::size_t sample);

// The number of outputs for training data that has `found` classes.
std::int64_t class_count(const DataRequest& request, std::int64_t found);

}  // namespace lockstep
