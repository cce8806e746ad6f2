#include <array>
#include <vector>

#include "base/error.h"
#include "base/files.h"
#include "loader/download.h"
#include "loader/formats/formats.h"

namespace lockstep {
namespace {

struct Format {
  bool (*holds)(const fs::path&);
  StoredData (*read)(const DataRequest&);
};

constexpr std::array kFormats{
    Format{holds_idx, read_idx},       Format{holds_cifar, read_cifar},
    Format{holds_list, read_list},     Format{holds_shards, read_shards},
    Format{holds_arrays, read_arrays}, Format{holds_class_folders, read_class_folders},
};

const Format* format_of(const fs::path& folder) {
  for (const Format& format : kFormats) {
    if (format.holds(folder)) return &format;
  }
  return nullptr;
}

fs::path locate(const fs::path& folder, std::string_view dataset) {
  if (!fs::exists(folder))
    throw bad_input("{} does not exist; pass --datadir, --download or --fake_data", folder.string());
  if (format_of(folder) != nullptr) return folder;
  if (!fs::is_directory(folder))
    throw bad_input("{} is a file; --datadir takes a folder or a CSV list (unpack an archive first)",
                    folder.string());

  std::vector<fs::path> others;
  for (const PublishedSet& set : published_sets()) {
    for (const fs::path& candidate : {folder / set.subfolder, folder / set.name}) {
      if (format_of(candidate) == nullptr) continue;
      if (set.name == dataset) return candidate;
      others.push_back(candidate);
    }
  }
  if (others.size() == 1) return others.front();
  if (!others.empty()) {
    throw bad_input("{} holds several data sets; choose one, as in --datadir {}", folder.string(),
                    others.front().string());
  }
  if (fs::exists(folder / "cifar-10-batches-py") || fs::exists(folder / "data_batch_1")) {
    throw bad_input(
        "{} holds CIFAR as Python pickles, which are never read; --download fetches the binary version",
        folder.string());
  }
  throw bad_input(
      "{} holds no data set: expected [train/]<class>/<images>, train.csv, train*.tar, train*.npy, "
      "train.safetensors, train-images-idx3-ubyte[.gz], data_batch_1.bin or train.bin",
      folder.string());
}

}  // namespace

StoredData open_data(DataRequest request, std::string_view dataset) {
  try {
    request.path = locate(request.path, dataset);
    return format_of(request.path)->read(request);
  } catch (const fs::filesystem_error& error) {
    const fs::path& path = error.path1().empty() ? request.path : error.path1();
    throw bad_input("cannot read {}: {}", path.string(), error.code().message());
  }
}

std::int64_t class_count(const DataRequest& request, std::int64_t found) {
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
