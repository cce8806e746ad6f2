#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <ranges>

#include "base/safetensors.h"
#include "base/text.h"
#include "loader/formats/labels.h"
#include "loader/formats/npy.h"
#include "loader/formats/splits.h"
#include "loader/formats/zip.h"

namespace lockstep {
namespace {

const Extensions kArrayFiles{".npy", ".npz", ".safetensors"};
constexpr std::array<std::string_view, 5> kTargetNames{"y", "label", "labels", "target", "targets"};
constexpr std::size_t kMaxNpzBytes = std::size_t{16} << 30;  // An .npz is unpacked into each rank's memory.

struct StoredArray {
  fs::path file;
  std::string name;
  Array numbers;
  std::optional<std::vector<std::string>> texts;  // An array of strings has these instead of `numbers`.
  std::string stored_name;                        // This name still has the split's word.

  std::int64_t rows() const {
    return texts ? std::ssize(*texts) : numbers.shape.empty() ? 0 : numbers.shape[0];
  }
};
using StoredArrays = std::vector<StoredArray>;

StoredArrays arrays_in(const SplitFile& file) {
  const SharedBytes bytes = InputFile(file.path).map();
  const std::string extension = to_lower(file.path.extension().string());
  StoredArrays arrays;
  const auto add_npy = [&](const std::string& name, const SharedBytes& npy) {
    StoredArray& array = arrays.emplace_back(file.path, to_lower(name), Array(), read_npy_texts(npy));
    if (!array.texts) array.numbers = read_npy(npy);
  };
  try {
    if (extension == ".npy") {
      add_npy(file.name.empty() ? "x" : file.name, bytes);
    } else if (extension == ".npz") {
      const ZipEntries entries = read_zip(bytes, kMaxNpzBytes);
      for (const auto& [name, npy] : entries) {
        // np.savez(file, array) leaves the name to the file.
        const bool nameless = entries.size() == 1 && name == "arr_0.npy";
        add_npy(!nameless ? fs::path(name).stem().string() : file.name.empty() ? "x" : file.name, npy);
      }
    } else {
      for (auto& [name, array] : read_safetensors(bytes))
        arrays.push_back({file.path, to_lower(name), std::move(array)});
    }
  } catch (const Error& error) {
    throw bad_input("cannot read {}: {}", file.path.string(), error.what());
  }
  return arrays;
}

// Takes the split's word out of a name such as x_train.
std::optional<Part> take_part(std::string& name) {
  std::vector<std::string> words = split(name, "_-. ");
  const auto word =
      std::ranges::find_if(words, [](const std::string& text) { return part_named(text).has_value(); });
  if (word == words.end()) return std::nullopt;
  const auto part = part_named(*word);
  words.erase(word);
  name = words.empty() ? "x" : fmt::format("{}", fmt::join(words, "_"));
  return part;
}

// Returns the split's own files, or else those that may hold every split, such as mnist.npz.
std::vector<SplitFile> array_files(const DataRequest& request) {
  std::vector<SplitFile> files = files_of(request.path, request.split, kArrayFiles, request.read_options);
  if (!files.empty() || !request.read_options.files(request.split).empty()) return files;
  files = files_of(request.path, Split::kTrain, kArrayFiles, request.read_options);
  if (files.empty() && fs::is_directory(request.path) && !sorted_into_classes(request))
    files = unnamed_files(request.path, kArrayFiles, request.read_options);
  if (request.split == Split::kEval)
    std::erase_if(files,
                  [](const SplitFile& file) { return to_lower(file.path.extension().string()) == ".npy"; });
  return files;
}

// Returns the split's arrays, if any, sorted by name. `others` gets those of no split, such as class names.
StoredArrays arrays_of(const DataRequest& request, StoredArrays& others) {
  const bool has_files = !files_of(request.path, request.split, kArrayFiles, request.read_options).empty();
  std::map<Part, StoredArrays> parts;
  for (const SplitFile& file : array_files(request)) {
    StoredArrays arrays = arrays_in(file);
    const bool may_split = to_lower(file.path.extension().string()) == ".npz";
    std::vector<std::optional<Part>> name_parts;
    for (StoredArray& array : arrays) {
      array.stored_name = array.name;
      name_parts.push_back(may_split ? take_part(array.name) : std::nullopt);
    }
    const bool splits_itself =
        std::ranges::any_of(name_parts, [](const auto& part) { return part.has_value(); });
    const Part usual = has_files && request.split == Split::kEval ? Part::kValidation : Part::kTrain;
    for (std::size_t i = 0; i < arrays.size(); ++i)
      (splits_itself && !name_parts[i] ? others : parts[name_parts[i].value_or(usual)])
          .push_back(std::move(arrays[i]));
  }
  const auto found =
      request.split == Split::kTrain ? parts.find(Part::kTrain) : parts.upper_bound(Part::kTrain);
  if (found == parts.end()) return {};
  std::ranges::stable_sort(found->second, {}, &StoredArray::name);
  return found->second;
}

void check_rows(const StoredArrays& arrays) {
  for (const StoredArray& array : arrays) {
    const std::string file = array.file.string();
    if (array.rows() == 0 || (!array.texts && count_elements(array.numbers.shape) == 0))
      throw bad_input("{}: '{}' has shape {}, and so no samples", file, array.name, array.numbers.shape);
    if (std::ranges::count(arrays, array.name, &StoredArray::name) > 1)
      throw bad_input("{}: this split has another array named '{}'", file, array.name);
    if (array.rows() != arrays.front().rows())
      throw bad_input("{}: '{}' has {} rows, but '{}' has {}", file, array.name, array.rows(),
                      arrays.front().name, arrays.front().rows());
  }
}

std::optional<StoredArray> take_target(StoredArrays& arrays, const DataRequest& request) {
  const std::vector<std::string>& given = request.read_options.label_columns;
  if (given.size() > 1) throw bad_input("--label_column takes one name for arrays");
  const auto is_target = [&](const StoredArray& array) {
    return given.empty() ? std::ranges::count(kTargetNames, array.name) > 0
                         : array.name == to_lower(given.front());
  };
  const auto count = std::ranges::count_if(arrays, is_target);
  if (count == 0 &&
      (request.read_options.predicts || (given.empty() && request.targets == TargetUse::kAsStored)))
    return std::nullopt;
  if (count != 1 || arrays.size() == 1) {
    std::vector<std::string> names;
    std::ranges::transform(arrays, std::back_inserter(names), &StoredArray::name);
    throw bad_input(
        "{} has the arrays {}, but must hold the model's inputs and one array of targets, named one of: {}; "
        "or name it with --label_column",
        request.path.string(), some_of(names, 8), fmt::join(kTargetNames, ", "));
  }
  const auto found = std::ranges::find_if(arrays, is_target);
  StoredArray target = std::move(*found);
  arrays.erase(found);
  return target;
}

Targets targets_of(const StoredArray& target, const DataRequest& request) {
  if (!target.texts) return to_targets({target.name, target.numbers}, target.file.string(), request);
  Labels labels(target.file.string(), Labels::From::kFiles);
  for (const std::string& text : *target.texts) labels.add(text.empty() ? "NA" : text);
  return to_targets(labels, request);
}

void check_other_arrays(const StoredArrays& inputs, const StoredArrays& others, const DataRequest& request) {
  const auto is_like_an_input = [&](const StoredArray& other) {
    return std::ranges::any_of(inputs, [&](const StoredArray& input) {
      const Shape& shape = input.numbers.shape;
      return shape.size() > 1 && other.rows() > 1 && other.numbers.type == input.numbers.type &&
             std::ranges::equal(shape | std::views::drop(1), other.numbers.shape | std::views::drop(1));
    });
  };
  const auto other = std::ranges::find_if(others, is_like_an_input);
  if (other != others.end() && request.read_options.train_files.empty())
    request.read_options.ambiguous(
        bad_input("{}: '{}' looks like data, but has no split in its name; name the file in --train_files to "
                  "go on without it",
                  other->file.string(), other->name));
  check_left_out(request.path, kArrayFiles, request.read_options, [&](const fs::path& file) {
    if (request.read_options.summary->paths.contains(file)) return false;
    try {
      return std::ranges::any_of(arrays_in({file}), is_like_an_input);
    } catch (const Error&) {
      return false;
    }
  });
}

}  // namespace

bool holds_arrays(const DataRequest& request) {
  if (request.split == Split::kTrain) return !array_files(request).empty();
  StoredArrays others;
  return !files_of(request.path, request.split, kArrayFiles, request.read_options).empty() ||
         !arrays_of(request, others).empty();
}

StoredData read_arrays(const DataRequest& request) {
  StoredArrays others;
  StoredArrays arrays = arrays_of(request, others);
  if (arrays.empty() && request.split == Split::kTrain)
    throw bad_input("{} holds no arrays for training", request.path.string());
  if (arrays.empty()) throw no_evaluation_data(request.path);
  check_rows(arrays);
  std::vector<fs::path> files;
  for (const StoredArray& array : arrays) {
    if (std::ranges::count(files, array.file) == 0) files.push_back(array.file);
  }
  const std::optional<StoredArray> target = take_target(arrays, request);

  StoredData data;
  std::vector<std::string> names;
  for (const StoredArray& array : arrays) {
    if (array.texts)
      throw bad_input("{}: '{}' holds strings, which only labels may be", array.file.string(), array.name);
    data.arrays.push_back({array.name, array.numbers});
    names.push_back(array.stored_name);
  }
  request.read_options.mark_used("train_files eval_files label_column");
  request.read_options.found(request.split, files,
                             fmt::format(", with the inputs {}{}", fmt::join(names, ", "),
                                         target ? " and the target " + target->stored_name : ""));
  if (request.split == Split::kTrain) check_other_arrays(arrays, others, request);
  if (request.read_options.predicts) {
    data.targets = placeholder_targets(arrays.front().rows(), request);
  } else if (target) {
    data.targets = targets_of(*target, request);
  }
  if (data.targets && data.arrays.size() == 1 && ImageArray::fits(data.arrays.front().values)) {
    data.images = std::make_shared<ImageArray>(data.arrays.front().values);
    data.arrays.clear();
  }
  return data;
}

}  // namespace lockstep
