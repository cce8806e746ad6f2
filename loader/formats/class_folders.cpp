#include <algorithm>

#include "base/names.h"
#include "base/text.h"
#include "loader/formats/labels.h"
#include "loader/formats/splits.h"
#include "loader/image/decode.h"
#include "loader/image/finder.h"

namespace lockstep {
namespace {

// A download's folders with these names are usually not classes.
constexpr std::string_view kNoClassNames =
    "train test val train[0-9_-]* test[0-9_-]* val[0-9_-]* valid[0-9_-]* *[_-]train *[_-]test training "
    "testing validation "
    "unlabel* image images img imgs mask masks gt label labels annotations";

bool is_no_class_name(const std::string& name) {
  return std::ranges::any_of(split(kNoClassNames, " "),
                             [&](const std::string& pattern) { return matches(to_lower(name), pattern); });
}

// An archive that was unpacked into a folder of its own name gives train/train/.
fs::path innermost(fs::path folder) {
  while (list_folder(folder).folders == std::vector{folder.filename().string()} &&
         !list_folder(folder / folder.filename()).folders.empty())
    folder /= folder.filename();
  return folder;
}

// Returns the folders whose subfolders are the split's classes.
std::vector<fs::path> class_roots(const DataRequest& request) {
  std::vector<fs::path> roots = named_paths(request.path, request.split, request.read_options);
  if (!roots.empty()) {
    std::erase_if(roots, [](const fs::path& path) { return !fs::is_directory(path); });
    std::ranges::transform(roots, roots.begin(), innermost);
    return roots;
  }
  if (!fs::is_directory(request.path)) return {};
  // A class may well be called "train" or "valid", but its folder then holds images, not folders.
  const auto split_folder = folder_of(request.path, request.split);
  if (split_folder && !list_folder(*split_folder).folders.empty()) return {innermost(*split_folder)};
  if (request.split == Split::kEval) return {};
  return {request.path};
}

bool holds_images(const fs::path& folder) {
  return std::ranges::any_of(list_folder(folder).files, has_image_extension);
}

// Returns a subfolder that seems to be a split or some other part of a download, not a class.
std::optional<std::string> ambiguous_class(const fs::path& root) {
  const std::vector<std::string> names = list_folder(root).folders;
  const auto odd = std::ranges::count_if(names, is_no_class_name);
  for (const std::string& name : names) {
    const bool holds_classes = std::ranges::any_of(
        list_folder(root / name).folders,
        [&](const std::string& child) { return child != name && std::ranges::binary_search(names, child); });
    // One such name among others may well be a class, as "train" is among vehicles.
    const bool unlabelled = matches(to_lower(name), "unlabel*") || to_lower(name) == "test";
    if (holds_classes || unlabelled || (is_no_class_name(name) && (odd > 1 || names.size() == 1)))
      return name;
  }
  return std::nullopt;
}

void check_layout(const DataRequest& request, const std::vector<fs::path>& roots) {
  const ReadOptions& read_options = request.read_options;
  if (request.split == Split::kEval || !read_options.train_files.empty()) return;
  const fs::path& root = roots.front();
  if (read_options.label_kind == ReadOptions::LabelKind::kAuto &&
      (request.targets != TargetUse::kAsStored || request.model.outputs > 0)) {
    if (const auto name = ambiguous_class(root)) {
      read_options.ambiguous(bad_input(
          "{} would be taken for a class; sort the images into a folder for each class and name the folder "
          "of those "
          "in --train_files, list their labels in a train.csv, or pass --label_kind names if it is one",
          (root / *name).string()));
    }
    if (const auto list = list_of_other_classes(request)) {
      read_options.ambiguous(
          bad_input("{} gives the images other labels than their folders do; pass --datadir {} to go by it, "
                    "or --label_kind names "
                    "to go by the folders",
                    list->string(), list->string()));
    }
  }
  if (root == request.path) return;
  const std::vector<std::string> classes = list_folder(root).folders;
  const std::vector<fs::path> evaluated = named_paths(request.path, Split::kEval, read_options);
  for (const std::string& name : list_folder(request.path).folders) {
    const fs::path other = request.path / name;
    if (other == folder_of(request.path, Split::kTrain) || part_named(name) > Part::kTrain ||
        std::ranges::count(evaluated, other) > 0)
      continue;
    const auto is_class = [&](const std::string& child) {
      return std::ranges::binary_search(classes, child) && holds_images(other / child);
    };
    if (std::ranges::any_of(list_folder(other).folders, is_class)) read_options.ambiguous(left_out(other));
  }
}

}  // namespace

bool holds_class_folders(const DataRequest& request) {
  return std::ranges::any_of(class_roots(request), [&](const fs::path& root) {
    const std::vector<std::string> folders = list_folder(root).folders;
    if (root != request.path) return !folders.empty();
    return std::ranges::any_of(folders, [&](const std::string& name) { return holds_images(root / name); });
  });
}

bool sorted_into_classes(const DataRequest& request) {
  const DataRequest training = request.for_split(Split::kTrain);
  if (!holds_class_folders(training)) return false;
  auto& known = request.read_options.summary->sorted_into_classes;
  const fs::path root = class_roots(training).front();
  if (!known.contains(root)) known[root] = list_folder(root).folders.size() > 1 && !ambiguous_class(root);
  return known[root];
}

Targets walk_class_folders(const DataRequest& request,
                           const std::function<std::int64_t(const fs::path&, const std::string&)>& add) {
  const std::vector<fs::path> roots = class_roots(request);
  if (roots.empty() && request.split == Split::kEval) throw no_evaluation_data(request.path);
  if (roots.empty()) throw bad_input("--train_files names no folder of classes in {}", request.path.string());
  check_layout(request, roots);
  std::multimap<std::string, fs::path> classes;  // class name -> folder, relative to the first root
  for (const fs::path& root : roots) {
    const Listing listing = list_folder(root);
    if (listing.folders.empty()) throw bad_input("{} holds no class folders", root.string());
    if (const auto stray = std::ranges::find_if(listing.files, has_image_extension);
        stray != listing.files.end())
      throw bad_input("{} is in no class folder", (root / *stray).string());
    for (const std::string& name : listing.folders)
      classes.emplace(name,
                      root == roots.front() ? fs::path(name) : fs::relative(root, roots.front()) / name);
  }

  Labels labels(roots.front().string(), Labels::From::kFolderNames);
  for (const auto& [name, folder] : classes) {
    const std::int64_t count = add(roots.front(), folder.string()) - std::ssize(labels.places());
    if (count > 0) labels.add(name, count);
    if (count == 0 && request.split == Split::kTrain)
      throw bad_input("{} holds no samples", (roots.front() / folder).string());
  }
  if (labels.places().empty()) throw no_evaluation_data(request.path);
  request.read_options.mark_used("train_files eval_files");
  request.read_options.found(request.split, roots, ", with a folder for each class");
  return to_targets(labels, request);
}

std::unique_ptr<ImageSource> read_loose_images(const DataRequest& request) {
  if (!fs::is_directory(request.path) || holds_list(request.for_split(Split::kTrain))) return nullptr;
  const auto split_folder = folder_of(request.path, request.split);
  const fs::path root = split_folder.value_or(request.path);
  if (!holds_images(root)) return nullptr;
  if (request.split == Split::kEval && !split_folder) throw no_evaluation_data(request.path);
  auto paths = std::make_unique<PathList>(root);
  for_each_image(root, ".", [&](const std::string& path) { paths->add(path); });
  request.read_options.found(request.split, {root});
  return decode_files(std::move(paths), request.decoding, root);
}

StoredData read_class_folders(const DataRequest& request) {
  std::unique_ptr<PathList> paths;
  fs::path origin;
  std::vector<std::string> others;
  Targets targets = walk_class_folders(request, [&](const fs::path& root, const std::string& name) {
    if (!paths) paths = std::make_unique<PathList>(origin = root);
    for_each_image(
        root, name, [&](const std::string& path) { paths->add(path); },
        [&](const std::string& path) { others.push_back(path); });
    return paths->size();
  });
  if (!others.empty())
    request.read_options.summary->origins[request.split] +=
        "; not images, by their names: " + some_of(others, 2);
  return {decode_files(std::move(paths), request.decoding, origin), std::move(targets)};
}

}  // namespace lockstep
