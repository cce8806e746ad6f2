#include <algorithm>
#include <cmath>
#include <map>
#include <ranges>
#include <utility>

#include "base/names.h"
#include "base/text.h"
#include "base/unicode.h"
#include "loader/formats/csv.h"
#include "loader/formats/labels.h"
#include "loader/formats/list_layout.h"
#include "loader/image/decode.h"

// A list is a table of images and their labels.
namespace lockstep {
namespace {

using ListMatch = ListLayout::ListMatch;
using Layouts = std::vector<ListLayout>;

constexpr std::size_t kFewRows = 8;
constexpr std::size_t kMostTextLists = 16;  // More text files are captions or boxes, one for each image.

bool is_text(const SplitFile& file) { return !matches(to_lower(file.path.string()), "*.[ct]sv"); }

// A list in an unknown encoding must be refused, while notes beside the data do no harm in any. Latin-1 takes
// every byte, and so shows which of the two a file is.
ListLayout layout_in_any_encoding(const SplitFile& file, Part part, ReadOptions read_options,
                                  std::exception_ptr& refusal) {
  try {
    return find_layout(file, part, read_options);
  } catch (const EncodingError&) {
    read_options.encoding = "latin1";
    ListLayout layout = find_layout(file, part, read_options);
    if (layout.match != ListMatch::kNoImages) refusal = std::current_exception();
    return layout;
  }
}

Layouts layouts_of(std::vector<SplitFile> files, Part part, const ReadOptions& read_options) {
  if (std::cmp_greater(std::ranges::count_if(files, is_text), kMostTextLists)) std::erase_if(files, is_text);
  Layouts layouts;
  for (const SplitFile& file : files) {
    if (matches(file.name, "*submission*") || matches(file.name, "*readme*") ||
        matches(file.name, "*licen[cs]e*"))
      continue;
    std::exception_ptr refusal;
    try {
      layouts.push_back(layout_in_any_encoding(file, part, read_options, refusal));
    } catch (const Error& error) {
      layouts.push_back({file, is_text(file) ? ListMatch::kNoImages : ListMatch::kUnclear, error.what()});
    }
    if (refusal) std::rethrow_exception(refusal);
  }
  std::ranges::stable_sort(layouts, std::greater(), [](const ListLayout& layout) {
    return std::pair(layout.match, layout.file.name.empty());
  });
  return layouts;
}

// Returns the lists that are named for `part`, the best first.
Layouts named_lists(const DataRequest& request, Part part) {
  std::vector<SplitFile> files = files_of(request.path, part, {".csv", ".tsv", ".txt"}, request.read_options);
  // Beside class folders, a text file only says something about their images.
  if (part == Part::kTrain && request.read_options.train_files.empty() && sorted_into_classes(request))
    std::erase_if(files, is_text);
  return layouts_of(std::move(files), part, request.read_options);
}

Layouts unnamed_lists(const DataRequest& request) {
  return layouts_of(unnamed_files(request.path, {".csv", ".tsv", ".txt"}, request.read_options), Part::kTrain,
                    request.read_options);
}

// Beside class folders, a table such as train_metadata.csv only describes the images.
bool is_list(const ListLayout& layout, const DataRequest& request) {
  if (layout.match < ListMatch::kUnclear) return false;
  const std::string& name = layout.file.name;
  const bool describes =
      layout.match == ListMatch::kUnclear
          ? !name.empty()
          : layout.match == ListMatch::kPlain && (matches(name, "*meta*") || matches(name, "*info*"));
  return !describes || !sorted_into_classes(request);
}

// Returns whether any row of `list` names the first image of `other`.
bool mentions(const ListLayout& list, const ListLayout& other, const std::string& encoding) {
  const auto stem = [](const std::string& cell) { return fs::path(as_path(cell)).stem(); };
  const fs::path wanted = stem(other.examples.front()[other.path]);
  CsvReader reader(list.file.path, encoding);
  for (Cells cells; reader.next(cells);) {
    if (list.path < cells.size() && stem(cells[list.path]) == wanted) return true;
  }
  return false;
}

bool share_images(const ListLayout& first, const ListLayout& second, const std::string& encoding) {
  return mentions(first, second, encoding) || mentions(second, first, encoding);
}

// Returns the lists that make up one split: all that the user named, or else the best.
Layouts chosen_from(Layouts layouts, const DataRequest& request) {
  if (!request.read_options.files(request.split).empty() || layouts.empty()) return layouts;
  const ListLayout& best = layouts.front();
  for (const ListLayout& other : layouts | std::views::drop(1)) {
    const bool worse =
        std::pair(other.match, other.file.name.empty()) < std::pair(best.match, best.file.name.empty());
    if (other.match < ListMatch::kPlain ||
        (worse && share_images(best, other, request.read_options.encoding)))
      continue;
    throw bad_input("{} and {} are lists of the same split; name one or both in --{}_files",
                    best.file.path.string(), other.file.path.string(),
                    request.split == Split::kTrain ? "train" : "eval");
  }
  layouts.resize(1);
  return layouts;
}

Layouts training_lists(const DataRequest& request) {
  Layouts layouts = named_lists(request, Part::kTrain);
  const auto is_none = [&](const ListLayout& layout) {
    return request.read_options.train_files.empty() ? !is_list(layout, request)
                                                    : layout.match == ListMatch::kNoImages;
  };
  if (std::ranges::all_of(layouts, is_none) && !sorted_into_classes(request))
    layouts = unnamed_lists(request);
  std::erase_if(layouts, is_none);
  return layouts;
}

// A list that the splits were cut from shares their images. Any other with the same columns is left-out data.
void check_other_lists(const ListLayout& training, const DataRequest& request) {
  if (training.match < ListMatch::kPlain) return;
  for (const ListLayout& other : unnamed_lists(request)) {
    if (other.match >= ListMatch::kPlain && other.header == training.header &&
        !share_images(training, other, request.read_options.encoding))
      request.read_options.ambiguous(left_out(other.file.path));
  }
}

// A competition's test list has the training list's columns, except the labels.
bool lacks_labels(const ListLayout& layout, const Layouts& training) {
  if (training.empty() || layout.header.empty() || layout.match == ListMatch::kHeaded) return false;
  const ListLayout& known = training.front();
  if (known.match < ListMatch::kPlain || known.labels.front() >= known.header.size()) return false;
  return std::ranges::all_of(layout.header, [&](const std::string& heading) {
    return heading != known.header[known.labels.front()] && std::ranges::count(known.header, heading) > 0;
  });
}

Layouts evaluation_lists(const DataRequest& request, const Layouts& training) {
  for (const Part part : {Part::kValidation, Part::kTest}) {
    Layouts layouts = named_lists(request, part);
    std::erase_if(layouts, [&](const ListLayout& layout) {
      if (!request.read_options.eval_files.empty()) return layout.match == ListMatch::kNoImages;
      return !is_list(layout, request) || lacks_labels(layout, training);
    });
    if (!layouts.empty()) return layouts;
  }
  return {};
}

// Holds the rows of one part.
struct Rows {
  std::unique_ptr<PathList> paths;
  Labels labels;
  std::vector<double> numbers;  // Several label columns fill this instead of `labels`.
  std::size_t relabelled = 0;   // This counts rows that give the previous row's image another label.
};

class RowReader {
 public:
  RowReader(const DataRequest& request, fs::path root)
      : read_options_(request.read_options), root_(std::move(root)) {}

  // Rows without a split of their own go to `usual`.
  void read(const ListLayout& layout, Part usual) {
    if (layout.match < ListMatch::kPlain) throw bad_input("{}", layout.problem);
    folder_ = layout.root == root_ ? fs::path() : fs::relative(layout.root, root_);
    CsvReader reader(layout.file.path, read_options_.encoding);
    Cells cells;
    for (std::size_t row = 0; row < layout.rows_above; ++row) reader.next(cells);
    while (reader.next(cells)) {
      if (filled_width(cells) > layout.width)
        throw reader.error("this row has more cells than the first; quote cells that hold the separator");
      cells.resize(layout.width);
      const auto part = layout.part ? part_named(cells[*layout.part]) : usual;
      if (!part) throw reader.error("this row's split is not train, val or test");
      if (part == Part::kTest && cells[layout.labels.front()].empty()) continue;

      add_row(layout, cells, *part, reader);
    }
  }

  std::map<Part, Rows>& parts() { return parts_; }

 private:
  void add_row(const ListLayout& layout, const Cells& cells, Part part, const CsvReader& reader) {
    Rows& rows = parts_.try_emplace(part, nullptr, Labels(layout.file.path.string(), Labels::From::kTable))
                     .first->second;
    if (!rows.paths) rows.paths = std::make_unique<PathList>(root_);
    const std::string image =
        image_of(layout, as_path(cells[layout.path]), layout.part ? part : layout.named_part, reader);
    rows.paths->add((folder_ / image).string());
    if (const std::string top = image.substr(0, image.find('/')); top != image)
      read_options_.summary->paths.insert(layout.root / top);
    for (const std::size_t column : layout.labels)
      add_label(rows, read_options_.predicts ? "" : label_of(cells[column], reader), layout.labels.size() > 1,
                reader);
    const std::vector<std::int32_t>& places = rows.labels.places();
    if (std::exchange(last_image_, image) == image && places.size() > 1 && places.back() != places.end()[-2])
      ++rows.relabelled;
  }

  static std::string image_of(const ListLayout& layout, const std::string& cell, Part part,
                              const CsvReader& reader) {
    const std::vector<std::string> found =
        layout.finder ? layout.finder->find(cell, part) : std::vector<std::string>();
    if (found.size() > 1)
      throw reader.error(
          fmt::format("'{}' could be {}; name the images' folder with --image_dir", cell, some_of(found, 3)));
    if (!found.empty()) return found.front();
    // A missing file is reported when it is read, where skip_bad_files applies.
    if (cell.empty() || (!layout.finder && !has_image_extension(cell)))
      throw reader.error("this row names no image file");
    // A list and the files' names may come from systems that write an accent in different ways.
    if (std::error_code ignored; !is_ascii(cell) && !fs::exists(layout.root / cell, ignored)) {
      for (const std::string& spelling : {composed(cell), decomposed(cell)})
        if (fs::exists(layout.root / spelling, ignored)) return spelling;
    }
    return cell;
  }

  std::string label_of(const std::string& cell, const CsvReader& reader) const {
    if (cell.empty() && std::ranges::count(read_options_.skip_labels, "na", to_lower) == 0)
      throw reader.error("this row has no label; --skip_labels NA leaves such rows out");
    if (cell.empty()) return "NA";
    std::string dotted = cell;
    std::ranges::replace(dotted, ',', '.');
    return reader.separator() != ',' && parse_number<double>(dotted) ? dotted : cell;
  }

  static void add_label(Rows& rows, const std::string& label, bool one_of_several, const CsvReader& reader) {
    if (!one_of_several) return rows.labels.add(label);
    const double number = parse_number<double>(label).value_or(NAN);
    if (!std::isfinite(number))
      throw reader.error(fmt::format("with several label columns each takes a number, not '{}'", label));
    rows.numbers.push_back(number);
  }

  const ReadOptions& read_options_;
  fs::path root_;
  fs::path folder_;  // This is the folder of the list's images, relative to the root.
  std::string last_image_;
  std::map<Part, Rows> parts_;
};

Targets targets_of(Rows& rows, const ListLayout& layout, const DataRequest& request) {
  if (layout.labels.size() == 1) return to_targets(rows.labels, request);
  Targets targets = to_targets(
      {kTargetField, array_of(Element::kFloat64, std::move(rows.numbers), {std::ssize(layout.labels)})},
      rows.labels.source(), request);
  if (targets.classes > 0 && !layout.header.empty()) {
    for (const std::size_t column : layout.labels)
      targets.class_names.push_back(column < layout.header.size() ? layout.header[column] : "");
  }
  return targets;
}

// A table of boxes repeats its images, and a competition's test list has a placeholder for a label.
void check_rows(const Rows& rows, const DataRequest& request) {
  const ReadOptions& read_options = request.read_options;
  const std::vector<std::int32_t>& places = rows.labels.places();
  if (request.split == Split::kEval) {
    const auto& classes = read_options.summary->classes;
    if (rows.labels.texts().size() > 1 || places.size() < kFewRows || !classes || classes->count < 2 ||
        !read_options.eval_files.empty())
      return;
    read_options.ambiguous(
        bad_input("{} has the label '{}' in every row, which may be a placeholder; pass "
                  "--validation_fraction 0.1, or name it in --eval_files",
                  rows.labels.source(), rows.labels.texts().front()));
  } else if (request.targets == TargetUse::kClasses &&
             read_options.label_kind == ReadOptions::LabelKind::kAuto &&
             10 * rows.relabelled > places.size()) {
    read_options.ambiguous(
        bad_input("{}: {} rows give the image of the row before another label; use a column of 0 or 1 for "
                  "each class, or pass "
                  "--label_kind names to train on each row",
                  rows.labels.source(), rows.relabelled));
  }
}

void note_origin(const Layouts& layouts, const DataRequest& request) {
  const ListLayout& first = layouts.front();
  std::vector<fs::path> files;
  for (const ListLayout& layout : layouts) files.push_back(layout.file.path);
  std::vector<std::string> labels;
  labels.reserve(first.labels.size());
  for (const std::size_t column : first.labels) labels.push_back(first.name_of(column));
  const auto example = first.finder
                           ? first.finder->find(as_path(first.examples.front()[first.path]), first.named_part)
                           : std::vector<std::string>();
  request.read_options.mark_used("train_files eval_files path_column label_column image_dir");
  request.read_options.found(
      request.split, files,
      fmt::format(", with images in {}{}{}{}", first.name_of(first.path),
                  example.empty() ? "" : fmt::format(" (such as {})", example.front()),
                  request.read_options.predicts ? "" : " and labels in " + some_of(labels, 4),
                  first.part ? ", split by " + first.name_of(*first.part) : ""));
}

}  // namespace

bool holds_list(const DataRequest& request) {
  const Layouts training = training_lists(request);
  if (request.split == Split::kTrain) return !training.empty();
  return !evaluation_lists(request, training).empty() ||
         (request.read_options.eval_files.empty() && !training.empty() && training.front().part);
}

bool holds_table(const DataRequest& request) {
  return request.split == Split::kTrain &&
         !files_of(request.path, Part::kTrain, {".csv", ".tsv", ".txt"}, request.read_options).empty();
}

std::optional<fs::path> list_of_other_classes(const DataRequest& request) {
  for (const ListLayout& layout : unnamed_lists(request)) {
    const bool named_so = layout.match == ListMatch::kPlain && matches(layout.file.name, "*label*");
    if (layout.match != ListMatch::kHeaded && !named_so) continue;
    std::map<fs::path, std::string> labels;  // keyed by folder
    for (const Cells& cells : layout.examples) {
      const std::string cell = as_path(cells[layout.path]);
      for (const fs::path image :
           layout.finder ? layout.finder->find(cell, Part::kTrain) : std::vector{cell}) {
        const std::string& label = cells[layout.labels.front()];
        if (labels.try_emplace(image.parent_path(), label).first->second != label) return layout.file.path;
      }
    }
  }
  return std::nullopt;
}

StoredData read_list(const DataRequest& request) {
  const DataRequest for_training = request.for_split(Split::kTrain);
  const Layouts training = training_lists(request);
  Layouts layouts =
      request.split == Split::kEval ? chosen_from(evaluation_lists(request, training), request) : Layouts();
  const bool eval_lists = !layouts.empty();
  if (!eval_lists)
    layouts = chosen_from(training.empty() ? named_lists(request, Part::kTrain) : training, for_training);
  if (layouts.empty()) throw bad_input("{} holds no list of images", request.path.string());
  if (request.split == Split::kTrain) check_other_lists(layouts.front(), request);

  RowReader reader(request, layouts.front().root);
  for (const ListLayout& layout : layouts) reader.read(layout, eval_lists ? Part::kValidation : Part::kTrain);
  const auto found = request.split == Split::kTrain ? reader.parts().find(Part::kTrain)
                                                    : reader.parts().upper_bound(Part::kTrain);
  if (found == reader.parts().end() && request.split == Split::kTrain)
    throw bad_input("{} has no training rows", request.path.string());
  if (found == reader.parts().end()) throw no_evaluation_data(request.path);
  note_origin(layouts, request);
  if (layouts.front().labels.size() == 1 && !request.read_options.predicts)
    check_rows(found->second, request);
  Targets targets = targets_of(found->second, layouts.front(), request);
  return {decode_files(std::move(found->second.paths), request.decoding, request.path), std::move(targets)};
}

}  // namespace lockstep
