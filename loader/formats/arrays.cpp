#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "base/safetensors.h"
#include "base/text.h"
#include "loader/formats/formats.h"
#include "loader/formats/npy.h"
#include "loader/formats/splits.h"

namespace lockstep {
namespace {

constexpr std::array<std::string_view, 5> kTargetNames{"y", "label", "labels", "target", "targets"};

std::vector<SplitFile> array_files(const fs::path& folder, Split split) {
  return files_of(folder, split, {".npy", ".npz", ".safetensors"});
}

std::vector<NamedArray> arrays_in(const SplitFile& file) {
  const SharedBytes bytes = InputFile(file.path).map();
  const std::string extension = to_lower(file.path.extension().string());
  try {
    if (extension == ".npz")
      throw bad_input("an archive can't be mapped; unzip it into a folder of that name");
    if (extension == ".npy") return {{file.name.empty() ? "x" : file.name, read_npy(bytes)}};
    return read_safetensors(bytes);
  } catch (const Error& error) {
    throw bad_input("cannot read {}: {}", file.path.string(), error.what());
  }
}

// Sorted by name.
std::vector<Column> read_columns(const fs::path& folder, Split split) {
  std::vector<Column> columns;
  for (const SplitFile& file : array_files(folder, split)) {
    for (auto& [name, array] : arrays_in(file)) {
      const Column column{to_lower(name), std::move(array)};
      if (column.values.shape.empty() || count_elements(column.values.shape) == 0)
        throw bad_input("{}: '{}' has shape {}, and so no samples", file.path.string(), name,
                        column.values.shape);
      if (std::ranges::count(columns, column.name, &Column::name) > 0)
        throw bad_input("{}: this split has another array named '{}'", file.path.string(), name);
      if (!columns.empty() && column.size() != columns.front().size()) {
        throw bad_input("{}: '{}' has {} rows, but '{}' has {}", file.path.string(), name, column.size(),
                        columns.front().name, columns.front().size());
      }
      columns.push_back(column);
    }
  }
  if (columns.empty()) throw no_evaluation_data(folder);
  std::ranges::sort(columns, {}, &Column::name);
  return columns;
}

std::optional<Column> take_target(std::vector<Column>& columns, const DataRequest& request) {
  const auto is_target = [](const Column& column) {
    return std::ranges::count(kTargetNames, column.name) > 0;
  };
  const auto count = std::ranges::count_if(columns, is_target);
  if (count == 0 && request.targets == TargetUse::kAsStored) return std::nullopt;
  if (count != 1 || columns.size() == 1) {
    throw bad_input("{} must hold the model's inputs and one array of targets, named one of: {}",
                    request.path.string(), fmt::join(kTargetNames, ", "));
  }
  const auto found = std::ranges::find_if(columns, is_target);
  Column target = std::move(*found);
  columns.erase(found);
  return target;
}

std::vector<std::int32_t> class_numbers(const Column& target, const DataRequest& request) {
  if (count_elements(target.values.shape) != target.size()) {
    throw bad_input("{}: '{}' has shape {}, but classification takes one class number per sample; see --task",
                    request.path.string(), target.name, target.values.shape);
  }
  std::vector<std::int32_t> labels(target.size());
  for (std::int64_t id = 0; id < target.size(); ++id) {
    double value = 0;
    target.values.read_row(id, &value);
    if (value != std::floor(value) || value < 0 || value >= kMaxClasses) {
      throw bad_input("{}: sample {} has label {}, which is not a class number; see --task",
                      request.path.string(), id, value);
    }
    labels[id] = static_cast<std::int32_t>(value);
  }
  return labels;
}

Targets to_classes(const Column& target, const DataRequest& request) {
  std::vector<Column> training = read_columns(request.path, Split::kTrain);
  const auto training_labels = class_numbers(take_target(training, request).value_or(target), request);
  const std::int64_t classes = class_count(request, std::ranges::max(training_labels) + 1);
  std::vector<std::int32_t> labels = class_numbers(target, request);
  for (std::size_t id = 0; id < labels.size(); ++id) check_label(labels[id], classes, request.path, id);
  return class_targets(std::move(labels), classes);
}

}  // namespace

bool holds_arrays(const fs::path& folder) { return !array_files(folder, Split::kTrain).empty(); }

StoredData read_arrays(const DataRequest& request) {
  StoredData data{.arrays = read_columns(request.path, request.split)};
  if (const auto target = take_target(data.arrays, request))
    data.targets = request.targets == TargetUse::kClasses ? to_classes(*target, request) : Targets{*target};
  if (data.targets && data.arrays.size() == 1 && ImageArray::fits(data.arrays.front().values)) {
    data.images = std::make_shared<ImageArray>(data.arrays.front().values);
    data.arrays.clear();
  }
  return data;
}

}  // namespace lockstep
