#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

// The safetensors container, apart from any tensor library.
namespace lockstep {

struct TensorRecord {
  std::string name;
  std::string dtype;  // "F32"
  std::vector<std::int64_t> shape;
  std::string_view bytes;  // only read_safetensors() sets it
};

// The records point into `file`. Throws bad input unless they cover its data exactly.
std::vector<TensorRecord> read_safetensors(std::string_view file);

// All that comes before the data of `records`, which must follow in this order.
std::string safetensors_header(const std::vector<TensorRecord>& records);

}  // namespace lockstep
