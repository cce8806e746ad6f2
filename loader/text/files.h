#pragma once

#include "loader/formats/splits.h"

namespace lockstep {

// The split's files of text or tokens, among those with `extensions`. If any has one of the `preferred`, the
// others are taken for its source, and left out. `path` may be the one training file, and a file that the
// reading names may have any extension.
//
// Corpora are often passed around without their training part; validation data then takes its place. Throws
// bad input if there are no files.
std::vector<fs::path> text_files_of(const fs::path& path, Split split, Extensions extensions,
                                    Extensions preferred = {}, const ReadOptions& read_options = {});

}  // namespace lockstep
