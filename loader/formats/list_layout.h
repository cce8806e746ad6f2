#pragma once

#include "loader/formats/formats.h"
#include "loader/image/finder.h"

namespace lockstep {

using Cells = std::vector<std::string>;

// Which column of a table is what, going by its first rows.
struct ListLayout {
  // From worst to best. Below kPlain, `problem` says why it can't be read.
  enum class ListMatch : std::uint8_t { kNoImages, kNoLabels, kUnclear, kPlain, kHeaded };

  SplitFile file;
  ListMatch match = ListMatch::kNoImages;
  std::string problem;

  Cells header;                 // may be empty
  std::size_t rows_above = 0;   // titles, and the header
  std::vector<Cells> examples;  // the first rows below those
  std::size_t width = 0;
  std::size_t path = 0;
  std::vector<std::size_t> labels;
  std::optional<std::size_t> part;
  Part own_part = Part::kTrain;  // by the file's name; it says which folder a bare name means

  fs::path root;                        // of the images
  std::shared_ptr<ImageFinder> finder;  // null if the cells are whole paths from there

  // "'breed'", or "column 2".
  std::string name_of(std::size_t column) const;
};

ListLayout find_layout(const SplitFile& file, Part part, const ReadOptions& read_options);

std::size_t filled_width(const Cells& cells);
// A cell as a path: lists that were made on Windows have backslashes.
std::string as_path(std::string cell);

}  // namespace lockstep
