#pragma once

#include <map>
#include <string>

#include "base/array.h"
#include "base/input_file.h"

// These functions read and write the safetensors format without a tensor library.
namespace lockstep {

using Metadata = std::map<std::string, std::string>;

struct NamedArray {
  std::string name;
  Array array;
};

// The arrays point into `file`. Throws bad input unless they cover its data exactly.
std::vector<NamedArray> read_safetensors(const SharedBytes& file);

// Returns all that precedes the data of `arrays`, which must follow in this order. Only their types and
// shapes are read. With a `size`, the header is padded to exactly that many bytes.
std::string safetensors_header(const std::vector<NamedArray>& arrays, Metadata metadata = {},
                               std::size_t size = 0);

// Returns the text entries of a file's __metadata__, or none if it is not a safetensors file.
Metadata read_metadata(std::string_view file);

}  // namespace lockstep
