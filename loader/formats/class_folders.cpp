#include <algorithm>

#include "loader/formats/formats.h"
#include "loader/formats/splits.h"
#include "loader/image/decode.h"

namespace lockstep {
namespace {

constexpr int kMaxDepth = 16;  // ends a cycle of links

void add_images(const fs::path& root, const std::string& folder, int depth, PathList& paths) {
  if (depth > kMaxDepth)
    throw bad_input("{} is nested more than {} deep", (root / folder).string(), kMaxDepth);
  const Listing listing = list_folder(root / folder);
  for (const std::string& file : listing.files) {
    if (has_image_extension(file)) paths.add(fmt::format("{}/{}", folder, file));
  }
  for (const std::string& child : listing.folders)
    add_images(root, fmt::format("{}/{}", folder, child), depth + 1, paths);
}

}  // namespace

bool holds_class_folders(const fs::path& folder) {
  if (!fs::is_directory(folder)) return false;
  return folder_of(folder, Split::kTrain) ||
         std::ranges::any_of(list_folder(folder).folders, [&](const std::string& name) {
           return !part_named(name) &&
                  std::ranges::any_of(list_folder(folder / name).files, has_image_extension);
         });
}

Targets walk_class_folders(const DataRequest& request,
                           const std::function<std::int64_t(const fs::path&, const std::string&)>& add) {
  // In one folder of classes, one may well be called "train": it then holds images, not folders.
  const auto train = folder_of(request.path, Split::kTrain);
  const bool has_splits =
      train && (!list_folder(*train).folders.empty() || folder_of(request.path, Split::kEval));
  const fs::path training = has_splits ? *train : request.path;
  fs::path root = training;
  if (request.split == Split::kEval) {
    const auto evaluation = folder_of(request.path, Split::kEval);
    if (!has_splits || !evaluation) throw no_evaluation_data(request.path);
    root = *evaluation;
  }

  auto class_names = list_folder(training).folders;
  const Listing listing = list_folder(root);
  if (listing.folders.empty()) throw bad_input("{} holds no class folders", root.string());
  if (const auto stray = std::ranges::find_if(listing.files, has_image_extension);
      stray != listing.files.end())
    throw bad_input("{} is in no class folder", (root / *stray).string());

  std::vector<std::int32_t> labels;
  for (const std::string& name : listing.folders) {
    const auto known = std::ranges::lower_bound(class_names, name);
    if (known == class_names.end() || *known != name)
      throw bad_input("{} is a class that the training set does not have", (root / name).string());
    const std::int64_t samples = add(root, name);
    if (samples == std::ssize(labels)) throw bad_input("{} holds no images", (root / name).string());
    labels.resize(samples, static_cast<std::int32_t>(known - class_names.begin()));
  }
  const std::int64_t classes = class_count(request, std::ssize(class_names));
  return class_targets(std::move(labels), classes, std::move(class_names));
}

std::unique_ptr<ImageSource> read_loose_images(const DataRequest& request) {
  if (!fs::is_directory(request.path) || holds_list(request.path)) return nullptr;
  const auto own_folder = folder_of(request.path, request.split);
  const fs::path root = own_folder.value_or(request.path);
  if (std::ranges::none_of(list_folder(root).files, has_image_extension)) return nullptr;
  if (request.split == Split::kEval && !own_folder) throw no_evaluation_data(request.path);
  auto paths = std::make_unique<PathList>(root);
  add_images(root, ".", 0, *paths);
  return decode_files(std::move(paths), request.decoding, root);
}

StoredData read_class_folders(const DataRequest& request) {
  std::unique_ptr<PathList> paths;
  fs::path origin;
  Targets targets = walk_class_folders(request, [&](const fs::path& root, const std::string& name) {
    if (!paths) paths = std::make_unique<PathList>(origin = root);
    add_images(root, name, 0, *paths);
    return paths->size();
  });
  return {decode_files(std::move(paths), request.decoding, origin), std::move(targets)};
}

}  // namespace lockstep
