#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "loader/formats/splits.h"

namespace lockstep {

using VisitPath = std::function<void(const std::string&)>;

// Visits the images under `folder` of `root` in ImageFolder's order, by their paths from `root`.
void for_each_image(const fs::path& root, const std::string& folder, const VisitPath& visit,
                    const VisitPath& visit_other = {});

// Finds the images that a list names without their folder or their extension.
class ImageFinder {
 public:
  // The finder lists the images under `root` on the first call to find().
  explicit ImageFinder(fs::path root) : root_(std::move(root)) {}

  // Returns the paths from the root that `name` could mean. Folders named after `part` are preferred.
  std::vector<std::string> find(const std::string& name, Part part);

 private:
  fs::path root_;
  bool listed_ = false;
  bool has_training_folder_ = false;
  std::unordered_multimap<std::string, std::string> by_stem_;
};

}  // namespace lockstep
