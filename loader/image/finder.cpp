#include "loader/image/finder.h"

#include <algorithm>

#include "base/text.h"
#include "loader/image/decode.h"

namespace lockstep {
namespace {

constexpr int kMaxDepth = 16;  // The limit ends a cycle of symbolic links.

std::string without_image_extension(const std::string& name) {
  return has_image_extension(name) ? name.substr(0, name.rfind('.')) : name;
}

std::string stem_of(const std::string& path) {
  return without_image_extension(path.substr(path.rfind('/') + 1));
}

bool is_named_after(const std::string& path, Part part) {
  const std::string folder = fs::path(path).parent_path().string();
  return std::ranges::any_of(split(folder, "/_-. 0123456789"),
                             [&](const std::string& word) { return part_named(word) == part; });
}

}  // namespace

void for_each_image(const fs::path& root, const std::string& folder, const VisitPath& visit,
                    const VisitPath& visit_other) {
  if (std::ranges::count(folder, '/') > kMaxDepth)
    throw bad_input("{} is nested more than {} deep", (root / folder).string(), kMaxDepth);
  const Listing listing = list_folder(root / folder);
  for (const std::string& file : listing.files) {
    const VisitPath& visitor = has_image_extension(file) ? visit : visit_other;
    if (visitor) visitor(fmt::format("{}/{}", folder, file));
  }
  for (const std::string& child : listing.folders)
    for_each_image(root, fmt::format("{}/{}", folder, child), visit, visit_other);
}

std::vector<std::string> ImageFinder::find(const std::string& name, Part part) {
  if (!std::exchange(listed_, true)) {
    for_each_image(root_, ".", [this](const std::string& path) {
      by_stem_.emplace(stem_of(path), path.substr(2));
      has_training_folder_ = has_training_folder_ || is_named_after(path, Part::kTrain);
    });
  }
  const std::string ending = "/" + fs::path(name).lexically_normal().string();
  std::vector<std::string> paths;
  for (auto [entry, end] = by_stem_.equal_range(stem_of(name)); entry != end; ++entry) {
    const std::string whole = "/" + (root_ / entry->second).string();
    if (whole.ends_with(ending) || without_image_extension(whole).ends_with(ending))
      paths.push_back(entry->second);
  }
  std::ranges::sort(paths);
  // A training image that is missing must not be replaced by a test image of its name.
  if (part == Part::kTrain && has_training_folder_) {
    std::erase_if(paths, [](const std::string& path) {
      return is_named_after(path, Part::kTest) && !is_named_after(path, Part::kTrain);
    });
  }
  // A validation list is often cut from the training list, and its images stay where they were.
  for (const Part wanted : {part, part == Part::kValidation ? Part::kTrain : part}) {
    const auto elsewhere = [&](const std::string& path) { return !is_named_after(path, wanted); };
    if (paths.size() > 1 && !std::ranges::all_of(paths, elsewhere)) std::erase_if(paths, elsewhere);
  }
  return paths;
}

}  // namespace lockstep
