#pragma once

#include <cstdint>

namespace lockstep {

// A GPU's matrix products need aligned rows, and run fastest on whole tiles.
constexpr std::int64_t kLogitsPadding = 64;

// The row-entropy kernel computes each row's cross-entropy in float32, and overwrites the logits with their
// gradient in their original type.
struct RowEntropyArgs {
  enum class Type : std::uint8_t { kFloat32, kBFloat16, kFloat16 };

  Type type;
  void* logits;  // [rows, width]
  std::int64_t rows;
  std::int64_t width;    // The width is a multiple of kLogitsPadding.
  std::int64_t classes;  // Columns from `classes` on are ignored, and get a gradient of 0.
  const std::int64_t* labels;
  std::int64_t ignored_label;
  float* losses;  // A row's loss is NaN if its label is out of range.
};

void cuda_row_entropy(const RowEntropyArgs& args, void* stream);
// Returns LibTorch's current stream on the current device.
void* current_cuda_stream();
// Returns whether the current device can multiply bfloat16 matrices into a float32 result.
bool cuda_upcasts_bfloat16();

}  // namespace lockstep
