#pragma once

#include "base/array.h"
#include "base/input_file.h"
#include "loader/read_options.h"

namespace lockstep {

// Returns the ids in a .npy file, row after row, or in a raw file. A raw file is uint16 without a header,
// unless `read_options` or a recognised header says otherwise. One that looks different is ambiguous.
Array read_token_file(const fs::path& file, const ReadOptions& read_options);
Array parse_raw_tokens(const SharedBytes& bytes, const ReadOptions& read_options, const std::string& source);

}  // namespace lockstep
