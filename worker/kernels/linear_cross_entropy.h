#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

// A vocabulary's output layer, and the settings of its cross-entropy.
struct OutputLayer {
  at::Tensor weight;
  at::Tensor bias;           // may be undefined
  at::Tensor class_weights;  // likewise
  std::int64_t ignored_label;
  double label_smoothing = 0;
  std::optional<at::ScalarType> logits_type;  // for the loss; otherwise the layer's, in 32 bits or more
};

// Enough that a chunk's products run at full speed.
std::int64_t rows_per_chunk(std::int64_t classes, at::Device device);

// The summed cross-entropy of linear(hidden), for hidden [N, features] and labels [N]. Logits exist for
// `most_rows` at a time. Forward takes their gradients right away, so backward has only to scale those.
// If there is a `likeliest`, an int64 tensor [N], it gets the place of each row's largest logit.
at::Tensor linear_cross_entropy(at::Tensor hidden, const at::Tensor& labels, OutputLayer layer,
                                std::int64_t most_rows, const std::optional<at::Tensor>& likeliest = {});

}  // namespace lockstep
