#pragma once

#include <cstdint>

namespace lockstep {

// A GPU's matrix products need aligned rows, and run fastest on whole tiles.
constexpr std::int64_t kLogitsPadding = 64;

// The cross-entropy of each row of logits, which become their gradient without leaving their type. It is
// computed in float32.
struct RowEntropyArgs {
  enum class Type : std::uint8_t { kFloat32, kBFloat16, kFloat16 };

  Type type;
  void* logits;  // [rows, width]
  std::int64_t rows;
  std::int64_t width;    // a multiple of kLogitsPadding
  std::int64_t classes;  // the columns after those count for nothing, and get a gradient of 0
  const std::int64_t* labels;
  std::int64_t ignored_label;
  float* losses;  // NaN for a label that is no class
};

void cuda_row_entropy(const RowEntropyArgs& args, void* stream);
// LibTorch's, on the current device.
void* current_cuda_stream();
// Whether the current device can multiply bfloat16 matrices into a float32 one.
bool cuda_upcasts_bfloat16();

}  // namespace lockstep
