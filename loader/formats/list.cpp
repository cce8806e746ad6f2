#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "base/text.h"
#include "base/unicode.h"
#include "loader/formats/csv.h"
#include "loader/formats/formats.h"
#include "loader/formats/splits.h"
#include "loader/image/decode.h"

// A table of image paths and their labels.
namespace lockstep {
namespace {

using Cells = std::vector<std::string>;

constexpr std::array<std::string_view, 6> kLabelHeadings{"label",  "labels",   "class",
                                                         "target", "category", "y"};
constexpr std::array<std::string_view, 3> kSplitHeadings{"split", "set", "subset"};

struct Layout {
  std::size_t path;
  std::size_t label;
  std::optional<std::size_t> part;
  std::size_t width;
};

// The rows of one part. Labels are numbered as they first appear.
struct Rows {
  std::unique_ptr<PathList> paths;
  std::vector<std::int32_t> labels;
  std::map<std::string, std::int32_t> label_numbers;
};

std::vector<SplitFile> list_files(const fs::path& folder, Split split) {
  return files_of(folder, split, {".csv", ".tsv"});
}

std::size_t filled_width(const Cells& cells) {
  std::size_t width = cells.size();
  while (width > 0 && cells[width - 1].empty()) --width;
  return width;
}

std::optional<std::size_t> column_headed(const Cells& header, std::span<const std::string_view> headings) {
  for (const std::string_view heading : headings) {
    const auto found = std::ranges::find(header, heading, to_lower);
    if (found != header.end()) return found - header.begin();
  }
  return std::nullopt;
}

// Reads up to the first row that names an image, and leaves it in `cells`. Above it may stand titles and a
// header.
Layout find_layout(CsvReader& reader, Cells& cells) {
  Cells header;
  while (true) {
    if (!reader.next(cells)) throw reader.error("no row names an image file");
    if (std::ranges::any_of(cells, has_image_extension)) break;
    if (column_headed(header, kLabelHeadings) && filled_width(cells) > 1)
      throw reader.error("this row names no image file");
    if (filled_width(cells) > 1) header = cells;
  }
  const std::size_t path = std::ranges::find_if(cells, has_image_extension) - cells.begin();
  Layout layout{path, 0, column_headed(header, kSplitHeadings),
                std::max(filled_width(header), filled_width(cells))};
  if (const auto label = column_headed(header, kLabelHeadings)) {
    layout.label = *label;
    return layout;
  }
  std::vector<std::size_t> others;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    if (i != path && i != layout.part && !cells[i].empty()) others.push_back(i);
  }
  if (others.size() != 1) throw reader.error("cannot tell which column holds the labels; head it 'label'");
  layout.label = others.front();
  return layout;
}

// Rows without a split of their own go to `usual`.
std::map<Part, Rows> read_rows(const fs::path& file, Part usual) {
  CsvReader reader(file);
  Cells cells;
  const Layout layout = find_layout(reader, cells);
  std::map<Part, Rows> parts;
  for (bool more = true; more; more = reader.next(cells)) {
    if (filled_width(cells) > layout.width)
      throw reader.error("this row has more cells than the first; quote cells that hold the separator");
    cells.resize(layout.width);
    std::string& path = cells[layout.path];
    std::string& label = cells[layout.label];
    if (!has_image_extension(path)) throw reader.error("this row names no image file");
    if (label.empty()) throw reader.error("this row has no label");
    label = composed(label);
    const auto part = layout.part ? part_named(cells[*layout.part]) : usual;
    if (!part) throw reader.error("this row's split is not train, val or test");

    std::ranges::replace(path, '\\', '/');
    if (std::string dotted = label; reader.separator() != ',') {
      std::ranges::replace(dotted, ',', '.');
      if (parse_number<double>(dotted)) label = dotted;
    }
    Rows& rows = parts[*part];
    if (!rows.paths) rows.paths = std::make_unique<PathList>(file.parent_path());
    rows.paths->add(path);
    rows.labels.push_back(rows.label_numbers.try_emplace(label, rows.label_numbers.size()).first->second);
  }
  return parts;
}

Rows rows_of(const fs::path& path, Split split) {
  auto files = fs::is_directory(path) ? list_files(path, split) : std::vector<SplitFile>{{path}};
  if (files.size() > 1) {
    throw bad_input("{} and {} are lists of the same split; keep one", files[0].path.string(),
                    files[1].path.string());
  }
  const bool own_file = fs::is_directory(path) && !files.empty() && split == Split::kEval;
  if (files.empty()) files = list_files(path, Split::kTrain);
  auto parts = read_rows(files.front().path, own_file ? Part::kValidation : Part::kTrain);
  if (split == Split::kTrain && !parts.contains(Part::kTrain))
    throw bad_input("{} has no training rows", path.string());
  const auto found = split == Split::kTrain ? parts.find(Part::kTrain) : parts.upper_bound(Part::kTrain);
  if (found == parts.end()) throw no_evaluation_data(path);
  return std::move(found->second);
}

std::optional<std::int32_t> class_number(const std::string& label) {
  const double number = parse_number<double>(label).value_or(-1);
  if (number != std::floor(number) || number < 0 || number >= kMaxClasses) return std::nullopt;
  return static_cast<std::int32_t>(number);
}

bool all_labels(const Rows& rows, const std::function<bool(const std::string&)>& test) {
  return std::ranges::all_of(rows.label_numbers, [&](const auto& entry) { return test(entry.first); });
}

template <typename T>
std::vector<T> translate(const Rows& rows, const std::function<T(const std::string&)>& meaning) {
  std::vector<T> meanings(rows.label_numbers.size());
  for (const auto& [label, number] : rows.label_numbers) meanings[number] = meaning(label);
  std::vector<T> values(rows.labels.size());
  std::ranges::transform(rows.labels, values.begin(), [&](std::int32_t number) { return meanings[number]; });
  return values;
}

Targets to_numbers(const Rows& rows, const fs::path& path) {
  return {{"target", array_of(Element::kFloat64, translate<double>(rows, [&](const std::string& label) {
                                const double number = parse_number<double>(label).value_or(NAN);
                                if (!std::isfinite(number))
                                  throw bad_input("{}: the label '{}' is not a number", path.string(), label);
                                return number;
                              }))}};
}

// Whole numbers are class numbers. Any other labels are names, numbered in sorted order.
Targets to_classes(const Rows& rows, const Rows& training, const DataRequest& request) {
  const bool numbered =
      all_labels(training, [](const std::string& label) { return class_number(label).has_value(); });
  std::vector<std::string> names;
  std::map<std::string, std::string> spellings;
  std::int64_t found = 0;
  for (const auto& [label, unused] : training.label_numbers) {
    found =
        std::max<std::int64_t>(found, numbered ? class_number(label).value_or(0) + 1 : std::ssize(names) + 1);
    if (numbered) continue;
    names.push_back(label);
    // Single letters may well be classes in both cases.
    if (const auto [other, fresh] =
            spellings.try_emplace(to_lower(label.substr(0, label.find_last_not_of(".,;") + 1)), label);
        !fresh && other->first.size() > 1)
      throw bad_input("{}: the labels '{}' and '{}' differ only in case or punctuation",
                      request.path.string(), other->second, label);
  }
  const std::int64_t classes = class_count(request, found);
  auto labels = translate<std::int32_t>(rows, [&](const std::string& label) {
    if (const auto number = class_number(label); numbered && number && *number < classes) return *number;
    const auto name = std::ranges::lower_bound(names, label);
    if (name == names.end() || *name != label)
      throw bad_input("{}: '{}' is a class that the training set does not have", request.path.string(),
                      label);
    return static_cast<std::int32_t>(name - names.begin());
  });
  return class_targets(std::move(labels), classes, std::move(names));
}

Targets targets_of(const Rows& rows, const DataRequest& request) {
  if (request.targets == TargetUse::kNumbers) return to_numbers(rows, request.path);
  const Rows other = request.split == Split::kEval ? rows_of(request.path, Split::kTrain) : Rows();
  const Rows& training = request.split == Split::kEval ? other : rows;
  const auto is_number = [](const std::string& label) { return parse_number<double>(label).has_value(); };
  const auto is_whole = [](const std::string& label) {
    return std::fmod(parse_number<double>(label).value_or(0), 1) == 0;
  };
  if (!all_labels(training, is_number) || all_labels(training, is_whole))
    return to_classes(rows, training, request);
  if (request.targets == TargetUse::kAsStored) return to_numbers(rows, request.path);
  throw bad_input("{} has fractions for labels; for those, pass --task regression", request.path.string());
}

}  // namespace

bool holds_list(const fs::path& path) {
  const std::string extension = to_lower(path.extension().string());
  if (fs::is_regular_file(path)) return extension == ".csv" || extension == ".tsv" || extension == ".txt";
  return !list_files(path, Split::kTrain).empty();
}

StoredData read_list(const DataRequest& request) {
  Rows rows = rows_of(request.path, request.split);
  Targets targets = targets_of(rows, request);
  return {decode_files(std::move(rows.paths), request.decoding, request.path), std::move(targets)};
}

}  // namespace lockstep
