#pragma once

#include "base/array.h"
#include "base/input_file.h"
#include "loader/read_options.h"

namespace lockstep {

// The ids in a .npy file, row after row, or in a raw file. A raw one is uint16 without a header, unless the
// reading or a header that it proves to have says otherwise; one that looks different raises a doubt.
Array read_token_file(const fs::path& file, const ReadOptions& read_options);
Array parse_raw_tokens(const SharedBytes& bytes, const ReadOptions& read_options, const std::string& source);

}  // namespace lockstep
