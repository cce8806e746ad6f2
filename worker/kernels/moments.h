#pragma once

#include "worker/kernels/elementwise.h"

// The statistics of BatchNorm, GroupNorm, LayerNorm and RMSNorm, which differ only in what they average over.
namespace lockstep {

struct Statistics {
  Shape shape;              // of the mean: the input's, with 1 where it is averaged over
  std::int64_t groups = 0;  // if not 0, dimension 1 has so many groups, each with one mean
  bool centres = true;      // RMSNorm does not
  double eps = 0;
  // BatchNorm's. With a momentum they follow the batch's statistics, and without they stand for them.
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

// Also moves the running statistics. `layout` is the input's.
Moments take_moments(const at::Tensor& input, const Layout& layout, const Statistics& statistics);

// Of the normalised input. The sums have the statistics' shape, in float64.
struct NormalisedGradient {
  at::Tensor values;
  bool may_overwrite;
  at::Tensor sum;
  at::Tensor correlation;  // the sum of its products with the normalised input
};

// The input's gradient, for statistics that are not fixed.
at::Tensor normalisation_backward(const at::Tensor& input, const Layout& layout, const Statistics& statistics,
                                  const Moments& moments, const NormalisedGradient& gradient);

// The mean over the dimensions that are 1 in `shape`. Its gradient is a broadcast, and takes no memory.
at::Tensor broadcast_mean(const at::Tensor& input, const Shape& shape);

}  // namespace lockstep
