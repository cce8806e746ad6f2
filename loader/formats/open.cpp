#include <algorithm>
#include <array>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "loader/download.h"
#include "loader/formats/formats.h"
#include "loader/formats/splits.h"
#include "loader/image/decode.h"

namespace lockstep {
namespace {

struct Format {
  bool (*holds)(const DataRequest&);
  StoredData (*read)(const DataRequest&);
};

// A single folder is not a set of classes, so the list beside it is meant, even if that list is faulty.
bool holds_table_beside_images(const DataRequest& request) {
  return fs::is_directory(request.path) && holds_table(request) && !folder_of(request.path, Split::kTrain) &&
         list_folder(request.path).folders.size() == 1;
}

constexpr std::array kFormats{
    Format{holds_idx, read_idx},
    Format{holds_cifar, read_cifar},
    Format{holds_list, read_list},
    Format{holds_shards, read_shards},
    Format{holds_arrays, read_arrays},
    Format{holds_table_beside_images, read_list},
    Format{holds_class_folders, read_class_folders},
    Format{holds_unsorted_images, read_unsorted_images},
    Format{holds_table, read_list},
};

const Format* format_of(const DataRequest& request) {
  const auto* found =
      std::ranges::find_if(kFormats, [&](const Format& format) { return format.holds(request); });
  return found == kFormats.end() ? nullptr : found;
}

Error no_data(const fs::path& path) {
  if (!fs::is_directory(path)) {
    return bad_input(
        "{} is a file; --datadir takes a folder, a CSV list, a tar shard or an .npz file (unpack any other "
        "archive first)",
        path.string());
  }
  if (fs::exists(path / "cifar-10-batches-py") || fs::exists(path / "data_batch_1"))
    return bad_input(
        "{} holds CIFAR as Python pickles, which are never read; --download fetches the binary version",
        path.string());
  return bad_input(
      "{} holds no data set: expected [train/]<class>/<images>, train.csv, train*.tar, train*.npy, *.npz, "
      "train.safetensors, train-images-idx3-ubyte[.gz], data_batch_1.bin or train.bin; --train_files names "
      "others",
      path.string());
}

// Returns the folder itself, or the one in which a publisher's archive or torchvision has put the files.
fs::path locate(const DataRequest& request, std::string_view dataset) {
  const fs::path& folder = request.path;
  if (!fs::exists(folder))
    throw bad_input("{} does not exist; pass --datadir, --download or --fake_data", folder.string());
  std::vector<fs::path> others;
  for (const PublishedSet& set : published_sets()) {
    for (const fs::path& candidate : {folder / set.subfolder, folder / set.name}) {
      if (!fs::is_directory(candidate) || format_of({candidate}) == nullptr) continue;
      if (format_of(request.for_split(Split::kTrain)) != nullptr) return folder;
      if (set.name == dataset) return candidate;
      others.push_back(candidate);
    }
  }
  if (others.size() > 1)
    throw bad_input("{} holds several data sets; choose one, as in --datadir {}", folder.string(),
                    others.front().string());
  return others.empty() ? folder : others.front();
}

// The evaluation split is in the training split's format if it can be, and otherwise in any.
StoredData read_split(DataRequest request) {
  const Format* training = format_of(request.for_split(Split::kTrain));
  if (training != nullptr && (request.split == Split::kTrain || training->holds(request)))
    return training->read(request);
  if (request.split == Split::kTrain) throw no_data(request.path);
  if (const Format* evaluation = format_of(request)) return evaluation->read(request);

  const ReadOptions& read_options = request.read_options;
  const bool is_file = !fs::is_directory(request.path);
  const bool has_splits =
      !is_file &&
      (folder_of(request.path, Split::kTrain) ||
       std::ranges::any_of(files_of(request.path, Split::kTrain, {""}),
                           [](const SplitFile& file) { return !has_image_extension(file.path.string()); }));
  if (training == nullptr) throw no_data(request.path);
  if (!read_options.evaluates_only || has_splits || !read_options.eval_files.empty())
    throw no_evaluation_data(request.path);
  request.read_options.eval_files = {is_file ? request.path.filename().string() : "."};
  return training->read(request);
}

}  // namespace

StoredData open_data(DataRequest request, std::string_view dataset) {
  try {
    request.path = locate(request, dataset);
    return read_split(request);
  } catch (const fs::filesystem_error& error) {
    const fs::path& path = error.path1().empty() ? request.path : error.path1();
    throw bad_input("cannot read {}: {}", path.string(), error.code().message());
  }
}

std::optional<Classes> training_classes(const DataRequest& request) {
  if (request.read_options.summary->classes) return request.read_options.summary->classes;
  DataRequest training = request.for_split(Split::kTrain);
  training.read_options.summary = std::make_shared<DataSummary>();
  const Format* format = format_of(training);
  if (format == nullptr) return std::nullopt;
  const std::optional<Targets> targets = format->read(training).targets;
  if (!targets) return std::nullopt;
  return Classes{targets->classes, targets->class_names, targets->multi_label};
}

std::int64_t class_count(const DataRequest& request, std::int64_t found) {
  request.read_options.mark_used("num_classes");
  if (request.classes > 0 && request.classes < found)
    throw bad_input("{} has {} classes, but --num_classes is {}", request.path.string(), found,
                    request.classes);
  return std::max(request.classes, found);
}

void check_label(std::int64_t label, std::int64_t classes, const fs::path& file, std::size_t sample) {
  if (label < classes) return;
  throw bad_input(
      "{}: sample {} has label {}, but there are {} classes; if that is wrong, pass --num_classes",
      file.string(), sample, label, classes);
}

}  // namespace lockstep
