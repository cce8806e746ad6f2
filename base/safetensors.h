#pragma once

#include <map>
#include <string>

#include "base/array.h"
#include "base/input_file.h"

// The safetensors container, apart from any tensor library.
namespace lockstep {

using Metadata = std::map<std::string, std::string>;

struct NamedArray {
  std::string name;
  Array array;
};

// The arrays point into `file`. Throws bad input unless they cover its data exactly.
std::vector<NamedArray> read_safetensors(const SharedBytes& file);

// All that comes before the data of `arrays`, which must follow in this order. Reads types and shapes alone.
// With a `size`, it is filled up to exactly that.
std::string safetensors_header(const std::vector<NamedArray>& arrays, Metadata metadata = {},
                               std::size_t size = 0);

// The entries of a file's __metadata__ that are text. None if it is no safetensors file.
Metadata read_metadata(std::string_view file);

}  // namespace lockstep
