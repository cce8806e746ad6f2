#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

constexpr std::int64_t kLeastVocabulary = 2048;

// The kernel suits vocabulary-sized logits on a CPU, where LibTorch passes over memory six times.
bool suits_wide_cross_entropy(const at::Tensor& logits);

// Returns the summed cross-entropy of logits [N, classes] and labels [N]. Forward reads the logits, and
// backward reads them and writes their gradient. A negative label adds nothing.
at::Tensor wide_cross_entropy(const at::Tensor& logits, const at::Tensor& labels);

// Returns the summed loss without autograd, and overwrites the contiguous logits with their gradient. Every
// row must have a label.
at::Tensor wide_cross_entropy_in_place(const at::Tensor& logits, const at::Tensor& labels);

}  // namespace lockstep
