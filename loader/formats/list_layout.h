#pragma once

#include "loader/formats/formats.h"
#include "loader/image/finder.h"

namespace lockstep {

using Cells = std::vector<std::string>;

// Says what each column of a table holds, judged by its first rows.
struct ListLayout {
  // The matches run from worst to best. Below kPlain, `problem` says why the table can't be read.
  enum class ListMatch : std::uint8_t { kNoImages, kNoLabels, kUnclear, kPlain, kHeaded };

  SplitFile file;
  ListMatch match = ListMatch::kNoImages;
  std::string problem;

  Cells header;                 // The header may be empty.
  std::size_t rows_above = 0;   // Titles and the header take up this many rows.
  std::vector<Cells> examples;  // These are the first rows of data.
  std::size_t width = 0;
  std::size_t path = 0;
  std::vector<std::size_t> labels;
  std::optional<std::size_t> part;
  Part named_part = Part::kTrain;  // The file's name gives this part, which picks the folder of a bare name.

  fs::path root;                        // Image paths are relative to this folder.
  std::shared_ptr<ImageFinder> finder;  // The finder is null if the cells are whole paths from `root`.

  // Names a column for messages, as in "'breed'" or "column 2".
  std::string name_of(std::size_t column) const;
};

ListLayout find_layout(const SplitFile& file, Part part, const ReadOptions& read_options);

std::size_t filled_width(const Cells& cells);
// Converts a cell to a path. Lists that were made on Windows have backslashes.
std::string as_path(std::string cell);

}  // namespace lockstep
