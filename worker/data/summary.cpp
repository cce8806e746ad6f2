#include "worker/data/summary.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/log.h"
#include "base/text.h"
#include "loader/formats/splits.h"
#include "loader/image/decode.h"

namespace lockstep {
namespace {

constexpr std::size_t kClassesShown = 12;
constexpr std::size_t kUnusedShown = 8;

std::string name_of_class(std::size_t number, const std::vector<std::string>& names) {
  return number < names.size() ? names[number] : std::to_string(number);
}

void log_unused(const DataSummary& summary, const fs::path& folder) {
  if (summary.paths.empty() || !fs::is_directory(folder)) return;
  std::set<std::string> used;
  for (const fs::path& path : summary.paths) {
    const fs::path within = path.lexically_normal().lexically_relative(folder.lexically_normal());
    if (!within.empty()) used.insert(*within.begin());
  }
  if (used.contains(".")) return;
  const Listing listing = list_folder(folder);
  std::vector<std::string> unused;
  for (const std::string& name : listing.folders) {
    if (!used.contains(name)) unused.push_back(name + "/");
  }
  for (const std::string& name : listing.files) {
    if (!used.contains(name) && !has_image_extension(name)) unused.push_back(name);
  }
  if (!unused.empty()) log::info("not used in {}: {}", folder.string(), some_of(unused, kUnusedShown));
}

}  // namespace

void log_splits(const Datasets& datasets, bool held_out, const DataSummary& summary, const fs::path& folder) {
  for (const auto& [split, dataset] : datasets) {
    const auto origin = summary.origins.find(held_out ? Split::kTrain : split);
    log::info("{} data: {}{}{}", split == Split::kTrain ? "training" : "evaluation",
              count_of(dataset->size(), "sample"), held_out && split == Split::kEval ? " held out" : "",
              origin == summary.origins.end() ? "" : " from " + origin->second);
  }
  log_unused(summary, folder);
}

void log_classes(const std::vector<std::int64_t>& counts, const std::vector<std::string>& names,
                 std::string_view noun) {
  std::vector<std::string> shown;
  for (std::size_t number = 0; number < std::min(counts.size(), kClassesShown); ++number)
    shown.push_back(fmt::format("{} ({})", name_of_class(number, names), counts[number]));
  const auto [fewest, most] = std::ranges::minmax(counts);
  log::info("{} {}: {}{}", counts.size(), noun, fmt::join(shown, ", "),
            shown.size() < counts.size() ? fmt::format(", ...; each has {} to {}", fewest, most) : "");
}

std::vector<std::int64_t> count_classes(const Targets& targets) {
  const Column& column = targets.column;
  std::vector<std::int64_t> counts(targets.classes);
  std::vector<double> row(count_elements(column.values.shape) / column.size());
  for (std::int64_t id = 0; id < column.size(); ++id) {
    if (std::ranges::binary_search(targets.unlabelled, id)) continue;
    column.values.read_row(id, row.data());
    if (row.size() == 1) ++counts.at(static_cast<std::size_t>(row[0]));
    for (std::size_t number = 0; row.size() > 1 && number < row.size(); ++number)
      counts.at(number) += row[number] > 0.5 ? 1 : 0;
  }
  return counts;
}

std::string describe_target(std::span<const double> target, std::int64_t classes,
                            const std::vector<std::string>& names) {
  if (classes > 0 && target.size() == 1) return name_of_class(static_cast<std::size_t>(target[0]), names);
  std::vector<std::string> parts;
  for (std::size_t i = 0; i < target.size(); ++i) {
    if (classes == 0) parts.push_back(fmt::format("{:g}", target[i]));
    if (classes > 0 && target[i] > 0.5) parts.push_back(name_of_class(i, names));
  }
  return some_of(parts, 4);
}

std::string describe_augmentation(const Augmentation& augmentation) {
  std::vector<std::string> parts;
  if (const auto& crop = augmentation.random_crop)
    parts.push_back(fmt::format("random crops of {:g} to {:g} of the area", crop->area.low, crop->area.high));
  if (augmentation.padding > 0) parts.push_back("shifts of up to " + count_of(augmentation.padding, "pixel"));
  if (augmentation.flip) parts.emplace_back("flips");
  const PhotometricAugment& photometric = augmentation.photometric;
  if (photometric.trivial_augment) parts.emplace_back("TrivialAugment");
  if (photometric.jitters_colors())
    parts.push_back(fmt::format("colour jitter of {}", photometric.color_jitter));
  if (photometric.erasing > 0)
    parts.push_back(fmt::format("erasing in {:g}% of the images", 100 * photometric.erasing));
  return parts.empty() ? "none" : fmt::format("{}", fmt::join(parts, ", "));
}

}  // namespace lockstep
