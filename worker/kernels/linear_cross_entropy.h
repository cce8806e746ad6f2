#pragma once

#include <ATen/core/Tensor.h>

namespace lockstep {

// An OutputLayer holds a vocabulary's output layer and the settings of its cross-entropy.
struct OutputLayer {
  at::Tensor weight;
  at::Tensor bias;           // The bias may be undefined.
  at::Tensor class_weights;  // The class weights may be undefined.
  std::int64_t ignored_label;
  double label_smoothing = 0;
  std::optional<at::ScalarType> logits_type;  // The default is the layer's type, but at least float32.
};

// Returns enough rows for a chunk's matrix products to run at full speed.
std::int64_t rows_per_chunk(std::int64_t classes, at::Device device);

// Returns the summed cross-entropy of linear(hidden), for hidden [N, features] and labels [N]. Logits exist
// for at most `most_rows` at a time. Forward computes the gradients at once, so backward only scales them.
// `likeliest`, an optional int64 tensor [N], receives each row's argmax.
at::Tensor linear_cross_entropy(at::Tensor hidden, const at::Tensor& labels, OutputLayer layer,
                                std::int64_t most_rows, const std::optional<at::Tensor>& likeliest = {});

}  // namespace lockstep
