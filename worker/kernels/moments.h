#pragma once

#include "worker/kernels/elementwise.h"

// Statistics describes BatchNorm, GroupNorm, LayerNorm and RMSNorm, which differ in what they average over.
namespace lockstep {

struct Statistics {
  Shape shape;              // The mean has the input's shape, with 1 in each averaged dimension.
  std::int64_t groups = 0;  // If nonzero, dimension 1 has this many groups, each with one mean.
  bool centres = true;      // RMSNorm does not subtract the mean.
  double eps = 0;
  // BatchNorm's running statistics track the batch's if there is a momentum, and replace them otherwise.
  at::Tensor running_mean;
  at::Tensor running_variance;
  std::optional<double> momentum;

  bool is_fixed() const { return running_mean.defined() && !momentum; }
};

// The normalised input is (input - mean) x scale.
struct Moments {
  at::Tensor mean;
  at::Tensor scale;
};

// Computes the moments, and updates the running statistics. `layout` is the input's layout.
Moments take_moments(const at::Tensor& input, const Layout& layout, const Statistics& statistics);

// This struct holds the gradient of the normalised input. Its sums are float64, in the statistics' shape.
struct NormalisedGradient {
  at::Tensor values;
  bool may_overwrite;
  at::Tensor sum;
  at::Tensor correlation;  // sum of gradient x normalised input
};

// Returns the input's gradient, for statistics that are not fixed.
at::Tensor normalisation_backward(const at::Tensor& input, const Layout& layout, const Statistics& statistics,
                                  const Moments& moments, const NormalisedGradient& gradient);

// Averages over the dimensions that are 1 in `shape`. The gradient is a broadcast, and takes no memory.
at::Tensor broadcast_mean(const at::Tensor& input, const Shape& shape);

}  // namespace lockstep
