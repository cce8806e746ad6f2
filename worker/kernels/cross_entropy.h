#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

constexpr std::int64_t kLeastVocabulary = 2048;

// For a vocabulary's worth of classes, on the CPU, where LibTorch's version passes over memory six times.
bool suits_wide_cross_entropy(const at::Tensor& logits);

// Of logits [N, classes] and labels [N], summed. Forward reads the logits, and backward reads them and writes
// their gradient. A negative label adds nothing.
at::Tensor wide_cross_entropy(const at::Tensor& logits, const at::Tensor& labels);

// The same without autograd, for contiguous logits, which become their gradient. Every row has a label.
at::Tensor wide_cross_entropy_in_place(const at::Tensor& logits, const at::Tensor& labels);

}  // namespace lockstep
