#include "loader/formats/list_layout.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "base/names.h"
#include "base/text.h"
#include "base/unicode.h"
#include "loader/formats/csv.h"
#include "loader/formats/labels.h"
#include "loader/image/decode.h"

namespace lockstep {
namespace {

using Columns = std::vector<std::size_t>;

constexpr std::size_t kExampleRows = 200;
constexpr std::array<std::string_view, 3> kSplitHeadings{"split", "set", "subset"};

std::optional<std::size_t> column_headed(const Cells& header, std::string_view heading) {
  const auto found = std::ranges::find(header, folded(heading), folded);
  return found == header.end() ? std::nullopt : std::optional<std::size_t>(found - header.begin());
}

Columns columns_headed(const Cells& header, std::span<const std::string_view> headings) {
  Columns columns;
  for (const std::string_view heading : headings) {
    if (const auto column = column_headed(header, heading)) columns.push_back(*column);
  }
  return columns;
}

class LayoutFinder {
  using ListMatch = ListLayout::ListMatch;

 public:
  LayoutFinder(const SplitFile& file, Part part, const ReadOptions& read_options)
      : part_(part), read_options_(read_options), layout_{file} {
    const fs::path folder = file.path.has_parent_path() ? file.path.parent_path() : ".";
    layout_.root = read_options.image_dir.empty() ? folder : folder / read_options.image_dir;
    if (!fs::is_directory(layout_.root))
      throw bad_input("--image_dir: {} is not a folder", layout_.root.string());
    auto& finder = read_options.summary->finders[layout_.root];
    if (!finder) finder = std::make_shared<ImageFinder>(layout_.root);
    layout_.finder = finder;
    layout_.named_part = part;
    for (const std::string& word : split(file.path.stem().string(), "_-. ")) {
      if (part != Part::kTrain && part_named(word) == Part::kTest) layout_.named_part = Part::kTest;
    }
    CsvReader reader(file.path, read_options.encoding);
    for (Cells cells; rows_.size() < kExampleRows && reader.next(cells);) {
      rows_.push_back(cells);
      lines_.push_back(reader.line());
    }
  }

  ListLayout find() {
    const bool found = find_first_row() && find_paths() && find_labels();
    if (found) check_header();
    return layout_;
  }

 private:
  bool give_up(ListMatch match, std::size_t row, std::string_view problem) {
    layout_.match = match;
    layout_.problem =
        fmt::format("{}:{}: {}", layout_.file.path.string(), row < lines_.size() ? lines_[row] : 1, problem);
    return false;
  }
  bool give_up(ListMatch match, std::string_view problem) {
    return give_up(match, layout_.rows_above, problem);
  }

  std::string names_of(const Columns& columns) const {
    std::vector<std::string> names;
    for (const std::size_t column : columns) names.push_back(layout_.name_of(column));
    return some_of(names, 6);
  }

  // Finds a column by its heading, or by its number counted from 1.
  std::optional<std::size_t> column_named(const std::string& name) const {
    if (const auto column = column_headed(layout_.header, name)) return column;
    const std::size_t number = parse_number<std::size_t>(name).value_or(0);
    return number >= 1 && number <= layout_.width ? std::optional(number - 1) : std::nullopt;
  }

  std::string no_such_column(std::string_view flag, const std::string& name) const {
    return layout_.header.empty()
               ? fmt::format("--{}: there is no header, so give a number from 1 to {}", flag, layout_.width)
               : fmt::format("--{}: {}", flag, unknown_name("column", name, layout_.header));
  }

  bool is_found(const std::string& cell) const {
    return !cell.empty() && !layout_.finder->find(as_path(cell), layout_.named_part).empty();
  }

  // Finds the first row that names an image. Titles and a header may come above it.
  bool find_first_row() {
    auto first = std::ranges::find_if(
        rows_, [](const Cells& cells) { return std::ranges::any_of(cells, has_image_extension); });
    if (first == rows_.end()) {
      first = std::ranges::find_if(rows_, [&](const Cells& cells) {
        return std::ranges::any_of(cells, [&](const std::string& cell) { return is_found(cell); });
      });
    }
    if (first == rows_.end())
      return give_up(ListMatch::kNoImages,
                     "no row names an image file; see --image_dir, or save a table of numbers as arrays");
    layout_.rows_above = first - rows_.begin();
    for (std::size_t row = 0; row < layout_.rows_above; ++row) {
      if (filled_width(rows_[row]) < std::min<std::size_t>(2, filled_width(*first))) continue;
      if (!columns_headed(layout_.header, kLabelNames).empty())
        return give_up(ListMatch::kUnclear, row, "this row names no image file");
      layout_.header = rows_[header_row_ = row];
    }
    layout_.width = std::max(filled_width(layout_.header), filled_width(*first));
    layout_.examples.assign(first, rows_.end());
    for (Cells& cells : layout_.examples) cells.resize(std::max(cells.size(), layout_.width));
    if (const Columns parts = columns_headed(layout_.header, kSplitHeadings); !parts.empty())
      layout_.part = parts.front();
    return true;
  }

  std::int64_t count_in(std::size_t column, const std::function<bool(const std::string&)>& test) const {
    return std::ranges::count_if(layout_.examples, [&](const Cells& cells) { return test(cells[column]); });
  }

  // Class numbers may well be the names of images too, but they repeat.
  bool holds_ids(std::size_t column) const {
    std::set<std::string> found;
    for (const Cells& cells : layout_.examples) {
      if (is_found(cells[column])) found.insert(cells[column]);
    }
    return 2 * found.size() > layout_.examples.size() || count_in(column, [&](const std::string& cell) {
                                                           return has_image_extension(cell) && is_found(cell);
                                                         }) > 0;
  }

  bool find_paths() {
    Columns columns;
    if (!read_options_.path_column.empty()) {
      const auto named = column_named(read_options_.path_column);
      if (!named)
        return give_up(ListMatch::kUnclear, no_such_column("path_column", read_options_.path_column));
      columns = {*named};
    } else {
      const Columns labels = headed_labels();
      for (std::size_t column = 0; column < layout_.width; ++column) {
        if (std::ranges::count(labels, column) == 0) columns.push_back(column);
      }
    }
    const auto those = [&](const std::function<bool(std::size_t)>& test) {
      Columns chosen;
      std::ranges::copy_if(columns, std::back_inserter(chosen), test);
      return chosen;
    };
    const auto is_path = [&](const std::string& cell) {
      std::error_code ignored;
      return has_image_extension(cell) && fs::exists(layout_.root / as_path(cell), ignored);
    };
    Columns found = those([&](std::size_t column) { return count_in(column, is_path) > 0; });
    const bool by_name = found.empty();
    if (by_name) found = those([&](std::size_t column) { return holds_ids(column); });
    if (!by_name || found.empty()) layout_.finder = nullptr;
    // If no image exists, the extension decides. Reading the files will then report that they are missing.
    if (found.empty())
      found = those([&](std::size_t column) { return count_in(column, has_image_extension) > 0; });
    if (found.empty())
      return give_up(ListMatch::kNoImages,
                     "no column names the image files; see --path_column and --image_dir");
    if (found.size() > 1 && !read_options_.keeps_guesses)
      return give_up(ListMatch::kUnclear,
                     fmt::format("{} all name images; choose one with --path_column", names_of(found)));
    layout_.path = found.front();
    return true;
  }

  Columns headed_labels() const {
    Columns columns;
    for (const std::string& name : read_options_.label_columns) {
      if (const auto column = column_named(name)) columns.push_back(*column);
    }
    if (!read_options_.label_columns.empty()) return columns;
    columns = columns_headed(layout_.header, kLabelNames);
    if (!columns.empty() && folded(layout_.header[columns.front()]).starts_with("label")) columns.resize(1);
    return columns;
  }

  // Checks that only one column is headed like labels or, if none is, that there is only one other column.
  bool choose_one(Columns& headed, const Columns& others) {
    if (read_options_.keeps_guesses && !headed.empty()) {
      headed.resize(1);  // A run that is being resumed may have taken the first.
      return true;
    }
    const auto x = column_headed(layout_.header, "x");
    const auto y = column_headed(layout_.header, "y");
    if (y && (headed.size() > 1 || (x && x != layout_.path))) std::erase(headed, *y);  // y is a coordinate.
    const Columns& candidates = headed.empty() ? others : headed;
    return candidates.size() <= 1 ||
           give_up(ListMatch::kUnclear,
                   fmt::format("cannot tell which of {} holds the labels; name it with --label_column",
                               names_of(candidates)));
  }

  bool find_labels() {
    if (read_options_.predicts) {  // A prediction reads no labels.
      layout_.labels = {layout_.path};
      layout_.match = ListMatch::kHeaded;
      return true;
    }
    for (const std::string& name : read_options_.label_columns) {
      if (!column_named(name))
        return give_up(part_ == Part::kTest ? ListMatch::kNoLabels : ListMatch::kUnclear,
                       no_such_column("label_column", name));
    }
    const auto is_filled = [&](std::size_t column) {
      return count_in(column, [](const std::string& cell) { return !cell.empty(); }) > 0;
    };
    Columns others;
    for (std::size_t column = 0; column < layout_.width; ++column) {
      if (column != layout_.path && column != layout_.part && is_filled(column)) others.push_back(column);
    }
    Columns& labels = layout_.labels = headed_labels();
    if (read_options_.label_columns.empty() && !choose_one(labels, others)) return false;
    layout_.match = labels.empty() ? ListMatch::kPlain : ListMatch::kHeaded;
    if (labels.empty()) labels = others;
    // With a split column, unlabelled test rows may come first.
    if (labels.empty() || (!layout_.part && std::ranges::none_of(labels, is_filled)))
      return give_up(ListMatch::kNoLabels, "this list has no labels");
    return true;
  }

  // A first row whose image is misspelt or missing must not pass for the header.
  void check_header() {
    const std::size_t column = layout_.labels.front();
    if (layout_.match == ListMatch::kHeaded || column >= layout_.header.size() ||
        layout_.header[column].empty())
      return;
    if (count_in(column, [&](const std::string& cell) { return cell == layout_.header[column]; }) > 0)
      give_up(ListMatch::kUnclear, header_row_, "this row names no image file");
  }

  Part part_;
  const ReadOptions& read_options_;
  ListLayout layout_;
  std::vector<Cells> rows_;
  std::vector<std::int64_t> lines_;
  std::size_t header_row_ = 0;
};

}  // namespace

std::string ListLayout::name_of(std::size_t column) const {
  return column < header.size() && !header[column].empty() ? fmt::format("'{}'", header[column])
                                                           : fmt::format("column {}", column + 1);
}

ListLayout find_layout(const SplitFile& file, Part part, const ReadOptions& read_options) {
  return LayoutFinder(file, part, read_options).find();
}

std::size_t filled_width(const Cells& cells) {
  std::size_t width = cells.size();
  while (width > 0 && cells[width - 1].empty()) --width;
  return width;
}

std::string as_path(std::string cell) {
  std::ranges::replace(cell, '\\', '/');
  return cell;
}

}  // namespace lockstep
