#pragma once

#include <memory>
#include <optional>

#include "loader/columns.h"
#include "loader/image/image_files.h"
#include "loader/read_options.h"

namespace lockstep {

// Says what a task does with the targets.
enum class TargetUse : std::uint8_t { kClasses, kNumbers, kAsStored };

// These hints are what an imported model says about its targets.
struct ModelHints {
  std::int64_t outputs = 0;
  bool real_target = false;      // The model's loss takes real numbers.
  std::int64_t target_size = 1;  // The model's loss takes this many numbers per sample.
};

struct DataRequest {
  fs::path path;
  Split split = Split::kTrain;
  std::int64_t classes = 0;  // 0 takes the data's own count.
  TargetUse targets = TargetUse::kClasses;
  Decoding decoding;
  ReadOptions read_options;
  ModelHints model;
  // These are the evaluated run's classes. They number the evaluation data, or else the training split's do.
  std::optional<Classes> known;

  DataRequest for_split(Split other) const {
    DataRequest request = *this;
    request.split = other;
    return request;
  }
};

// Holds one split: either images, or arrays to pass on as they are.
struct StoredData {
  std::shared_ptr<const ImageSource> images;
  std::optional<Targets> targets;  // Images always have targets.
  std::vector<Column> arrays;
  std::int64_t frames = 0;  // Unless this is 0, a sample is a clip of this many consecutive images.
};

// Recognises the format at `path`, or in the subfolder where its publisher's archive or torchvision puts
// it. `dataset` picks the subfolder when several sets share a folder.
StoredData open_data(DataRequest request, std::string_view dataset);

// Returns the classes from the data summary, or else reads the training split. Returns nothing without one.
std::optional<Classes> training_classes(const DataRequest& request);

// Each format has a test of whether the request's split is stored in it, and a reader.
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

// Unsorted images are image files, or folders that hold them directly. Only a prediction reads them.
bool holds_unsorted_images(const DataRequest& request);
StoredData read_unsorted_images(const DataRequest& request);

// Returns whether the training data is in folders that are surely classes. Files of other formats beside them
// then count as data only if their names say so.
bool sorted_into_classes(const DataRequest& request);
// Returns whether there is any table, even a faulty one, so that read_list() can explain the fault.
bool holds_table(const DataRequest& request);
// Returns a list beside the class folders whose labels disagree with those folders, if there is one.
std::optional<fs::path> list_of_other_classes(const DataRequest& request);

// Returns the unlabelled images directly in the folder or in its split's folder, or null if there are none.
std::unique_ptr<ImageSource> read_loose_images(const DataRequest& request);

// Walks [train/]<class>/..., and calls `add` with the split's folder and each class in it. `add` returns how
// many samples there are so far.
Targets walk_class_folders(const DataRequest& request,
                           const std::function<std::int64_t(const fs::path&, const std::string&)>& add);

// Reads video: a folder of frames or an .npy file for each clip, in class folders, or all clips in one array.
// It takes `frames` evenly from each clip; with 0, the clips must be equally long.
StoredData read_clips(const DataRequest& request, std::int64_t frames);

// Throws bad input that names the file and the sample, unless `label` is below `classes`.
void check_label(std::int64_t label, std::int64_t classes, const fs::path& file, std::size_t sample);

// Returns the number of outputs for training data that has `found` classes.
std::int64_t class_count(const DataRequest& request, std::int64_t found);

}  // namespace lockstep
