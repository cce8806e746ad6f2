#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/stack.h>

#include "worker/compile/substitutes/substitutes.h"
#include "worker/core/tensors.h"

namespace lockstep {
namespace {

at::Tensor average_along(const at::Tensor& x, std::int64_t dim, std::int64_t bins) {
  const std::int64_t size = x.size(dim);
  if (size % bins == 0) return x.unflatten(dim, {bins, size / bins}).mean(dim + 1);
  Tensors means;
  for (std::int64_t bin = 0; bin < bins; ++bin)
    means.push_back(x.slice(dim, bin * size / bins, (((bin + 1) * size) + bins - 1) / bins).mean(dim));
  return at::stack(means, dim);
}

// A box's mean is the mean of its rows' means.
void adaptive_avg_pool(Stack& stack) {
  at::Tensor x = stack[0].toTensor();
  const Shape bins = stack[1].toIntVector();
  for (std::int64_t dim = x.dim() - std::ssize(bins); const std::int64_t count : bins)
    x = average_along(x, dim++, count);
  stack = {x};
}

// Pools each frame and then over time. Ties go to the same element as in LibTorch's scan.
void max_pool3d(Stack& stack) {
  const auto triple = [&](std::size_t position) {
    const Shape given = stack[position].toIntVector();
    return given.size() == 1 ? Shape(3, given[0]) : given;
  };
  const Shape kernel = triple(1);
  const Shape stride = triple(2).empty() ? kernel : triple(2);
  const Shape padding = triple(3);
  const Shape dilation = triple(4);
  const bool ceil_mode = stack[5].toBool();
  const auto spatial = [](const Shape& all) { return at::IntArrayRef(all).slice(1); };

  const at::Tensor clips = stack[0].toTensor();
  const at::Tensor frames = at::max_pool2d(clips.flatten(-4, -3), spatial(kernel), spatial(stride),
                                           spatial(padding), spatial(dilation), ceil_mode)
                                .unflatten(-3, {clips.size(-4), clips.size(-3)});
  stack = {at::max_pool2d(frames.flatten(-2), {kernel[0], 1}, {stride[0], 1}, {padding[0], 0},
                          {dilation[0], 1}, ceil_mode)
               .unflatten(-1, {frames.size(-2), frames.size(-1)})};
}

}  // namespace

BoundOperators deterministic_pooling() {
  BoundOperators operators;
  const auto replace = [&](const char* name, void (*call)(Stack&)) {
    (operators[name] = operator_of({name})).call = call;
  };
  for (const char* name :
       {"aten::adaptive_avg_pool1d", "aten::adaptive_avg_pool2d", "aten::adaptive_avg_pool3d"})
    replace(name, adaptive_avg_pool);
  replace("aten::max_pool3d", max_pool3d);
  return operators;
}

}  // namespace lockstep
