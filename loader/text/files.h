#pragma once

#include "loader/formats/splits.h"

namespace lockstep {

// Returns the split's text or token files among those with `extensions`. If any has a `preferred` extension,
// the others are taken for its source and left out. `path` may be the one training file, and a file that
// `read_options` names may have any extension.
//
// Corpora are often passed around without their training part; validation data then takes its place. Throws
// bad input if there are no files.
std::vector<fs::path> text_files_of(const fs::path& path, Split split, Extensions extensions,
                                    Extensions preferred = {}, const ReadOptions& read_options = {});

}  // namespace lockstep
