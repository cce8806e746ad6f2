#include "loader/points/layouts.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/json.h"
#include "base/names.h"
#include "base/text.h"
#include "base/unicode.h"
#include "loader/formats/splits.h"
#include "loader/points/cloud.h"

namespace lockstep {
namespace {

constexpr const char* kCategoryFile = "synsetoffset2category.txt";
constexpr std::size_t kMaxListBytes = std::size_t{64} << 20;

using ByCategory = std::map<std::string, std::vector<ShapeList::Entry>>;

fs::path first_of(const fs::path& folder, std::initializer_list<const char*> names) {
  const auto* found =
      std::ranges::find_if(names, [&](const char* name) { return fs::exists(folder / name); });
  return found == names.end() ? fs::path() : folder / *found;
}

ByCategory list_shapenet(const fs::path& root, Split split, const std::string& encoding) {
  std::map<std::string, std::string> names;  // keyed by folder
  const fs::path table = root / kCategoryFile;
  for_each_line(read_text_file(table, encoding), table.string(), [&](std::string_view line) {
    const std::size_t gap = trim(line).find_last_of(" \t");
    if (trim(line).empty()) return;
    if (gap == std::string_view::npos) throw bad_input("expected a category and its folder");
    names[std::string(trim(line).substr(gap + 1))] = composed(trim(trim(line).substr(0, gap)));
  });

  const fs::path folder = root / "train_test_split";
  const fs::path list =
      split == Split::kTrain
          ? folder / "shuffled_train_file_list.json"
          : first_of(folder, {"shuffled_val_file_list.json", "shuffled_test_file_list.json"});
  if (list.empty()) throw no_evaluation_data(folder);
  const auto json = parse_json(read_text_file(list, encoding, kMaxListBytes), list.string(), 1);
  if (!json.is_array() || !std::ranges::all_of(json, &nlohmann::json::is_string))
    throw bad_input("{} is not a JSON list of names", list.string());
  ByCategory shapes;
  for (const std::string name : json) {
    const auto steps = lockstep::split(name, "/");
    const auto category = steps.size() < 2 ? names.end() : names.find(steps[steps.size() - 2]);
    if (category == names.end())
      throw bad_input("{}: '{}' is in none of the folders that {} names", list.string(), name, kCategoryFile);
    shapes[category->second].push_back(
        {fmt::format("{}/points/{}.pts", category->first, steps.back()),
         fmt::format("{}/points_label/{}.seg", category->first, steps.back())});
  }
  return shapes;
}

ByCategory list_modelnet_files(const fs::path& list, const std::string& encoding) {
  ByCategory shapes;
  for_each_line(read_text_file(list, encoding, kMaxListBytes), list.string(), [&](std::string_view line) {
    const auto steps = split(line, "/\\");
    if (steps.empty()) return;
    const std::size_t first = steps[0] == "." ? 1 : 0;
    if (steps.size() < first + 2) throw bad_input("expected <class>/.../<file>, not '{}'", trim(line));
    shapes[composed(steps[first])].push_back({fmt::format("{}", fmt::join(steps, "/"))});
  });
  return shapes;
}

bool is_cloud_file(const std::string& name) {
  return std::ranges::count(split(".off .ply .pts .xyz .txt", " "),
                            to_lower(fs::path(name).extension().string())) > 0;
}

ByCategory list_modelnet_folders(const fs::path& root, Split split) {
  ByCategory shapes;
  for (const std::string& category : list_folder(root).folders) {
    const auto folder = folder_of(root / category, split);
    if (!folder) continue;
    for (const std::string& file : list_folder(*folder).files) {
      if (is_cloud_file(file))
        shapes[composed(category)].push_back({fs::path(category) / folder->filename() / file});
    }
  }
  return shapes;
}

ByCategory list_any(const fs::path& root, Split split, const std::string& encoding) {
  if (fs::exists(root / kCategoryFile)) return list_shapenet(root, split, encoding);
  const fs::path training = first_of(root, {"trainval.txt", "train.txt"});
  if (training.empty()) return list_modelnet_folders(root, split);
  if (split == Split::kTrain) return list_modelnet_files(training, encoding);
  const fs::path list =
      training.stem() == "trainval" ? first_of(root, {"test.txt"}) : first_of(root, {"val.txt", "test.txt"});
  return list.empty() ? ByCategory() : list_modelnet_files(list, encoding);
}

}  // namespace

ShapeList list_shapes(const fs::path& root, Split split, const std::vector<std::string>& chosen,
                      const std::string& encoding) {
  require_data(root);
  ByCategory found = fs::is_directory(root) ? list_any(root, Split::kTrain, encoding) : ByCategory();
  if (found.empty()) {
    throw bad_input("{} holds no shapes: expected {}, trainval.txt, or <class>/train/*.off", root.string(),
                    kCategoryFile);
  }
  ShapeList shapes{.root = root, .encoding = encoding};
  std::vector<std::string> all;
  std::set<std::string> wanted;
  for (const std::string& name : chosen) wanted.insert(folded(name));
  for (const auto& [name, entries] : found) {
    all.push_back(name);
    if (wanted.erase(folded(name)) > 0 || chosen.empty()) shapes.categories.push_back(name);
  }
  if (!wanted.empty()) throw bad_input("--class_choice: {}", unknown_name("category", *wanted.begin(), all));

  if (split == Split::kEval) found = list_any(root, split, encoding);
  for (auto& [name, entries] : found) {
    if (!std::ranges::binary_search(all, name))
      throw bad_input("{}: '{}' is a category that the training set does not have", root.string(), name);
    const auto category = std::ranges::find(shapes.categories, name);
    if (category == shapes.categories.end()) continue;
    for (ShapeList::Entry& entry : entries) {
      entry.category = static_cast<std::int32_t>(category - shapes.categories.begin());
      shapes.entries.push_back(std::move(entry));
    }
  }
  if (shapes.entries.empty()) throw no_evaluation_data(root);
  return shapes;
}

std::vector<std::int64_t> count_parts(const ShapeList& shapes) {
  std::vector<std::int64_t> counts(shapes.categories.size(), 1);
  for (const ShapeList::Entry& entry : shapes.entries) {
    if (entry.parts.empty())
      throw bad_input("{} has no part labels; pointnet_seg needs ShapeNet-part's layout",
                      shapes.root.string());
    const fs::path file = shapes.root / entry.parts;
    for (const std::int64_t part :
         parse_parts(read_file(file, kMaxCloudBytes), file.string(), shapes.encoding))
      counts[entry.category] = std::max(counts[entry.category], part + 1);
  }
  return counts;
}

}  // namespace lockstep
