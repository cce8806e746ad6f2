#include "worker/kernels/moments.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/custom_function.h>

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Returns how many elements of the layout are reduced into each element of `shape`.
double count_behind(const Shape& shape, const Layout& layout) {
  return static_cast<double>(c10::multiply_integers(layout.sizes())) /
         static_cast<double>(c10::multiply_integers(shape));
}

// Each channel gets the mean of its group's values.
at::Tensor over_groups(const at::Tensor& values, std::int64_t groups) {
  if (groups == 0) return values;
  const at::Tensor grouped = values.reshape({values.size(0), groups, -1});
  return grouped.mean(2, /*keepdim=*/true).expand_as(grouped).contiguous().view(values.sizes());
}

// Computes both moments in one pass, in float64. The sums are shifted by each mean's first element, so that a
// large mean does not cancel the variance.
std::pair<at::Tensor, at::Tensor> mean_and_variance(const at::Tensor& input, const Layout& layout,
                                                    const Statistics& statistics) {
  const Shape& shape = statistics.shape;
  const double count = count_behind(shape, layout);
  Formula formula;
  const Term x = formula.input();
  if (!statistics.centres)
    return {input.new_zeros({}), evaluate(formula, layout, {input}, {{(x * x).index, shape}})[0].div_(count)};

  const at::Tensor origin = input.as_strided(shape, input.strides());
  const Term distance = x - formula.input();
  const Tensors sums = evaluate(formula, layout, {input, origin},
                                {{distance.index, shape}, {(distance * distance).index, shape}});
  const at::Tensor& offset = sums[0].div_(count);
  const at::Tensor variance = sums[1].div_(count).addcmul_(offset, offset, -1).clamp_min_(0);
  const at::Tensor mean = offset.add_(origin);
  if (statistics.groups == 0) return {mean, variance};
  const at::Tensor of_group = over_groups(mean, statistics.groups);
  return {of_group, over_groups(variance + (mean - of_group).square(), statistics.groups)};
}

class BroadcastMean : public torch::autograd::Function<BroadcastMean> {
 public:
  static at::Tensor forward(AutogradContext* autograd, const at::Tensor& input, const Shape& shape) {
    const Layout layout(input);
    Formula formula;
    const at::Tensor sum = evaluate(formula, layout, {input}, {{formula.input().index, shape}})[0];
    autograd->saved_data["sizes"] = layout.sizes();
    autograd->saved_data["count"] = count_behind(shape, layout);
    return sum.div_(count_behind(shape, layout)).to(input.scalar_type());
  }

  static variable_list backward(AutogradContext* autograd, const variable_list& gradients) {
    const at::Tensor each = gradients[0] / autograd->saved_data["count"].toDouble();
    return {each.expand(autograd->saved_data["sizes"].toIntVector()), {}};
  }
};

}  // namespace

Moments take_moments(const at::Tensor& input, const Layout& layout, const Statistics& statistics) {
  // As in LibTorch, updating the running statistics does not bump their version counter.
  const at::AutoDispatchBelowADInplaceOrView plain;
  const at::ScalarType type = input.scalar_type();
  if (statistics.is_fixed()) {
    return {statistics.running_mean.view(statistics.shape).clone(),
            (statistics.running_variance.view(statistics.shape) + statistics.eps).rsqrt_()};
  }
  const auto [mean, variance] = mean_and_variance(input, layout, statistics);
  if (statistics.running_mean.defined() && statistics.momentum) {
    const double count = count_behind(statistics.shape, layout);
    const double momentum = *statistics.momentum;
    statistics.running_mean.mul_(1 - momentum).add_(mean.flatten(), momentum);
    statistics.running_variance.mul_(1 - momentum).add_(variance.flatten(), momentum * count / (count - 1));
  }
  return {mean.to(type), variance.add_(statistics.eps).rsqrt_().to(type)};
}

at::Tensor normalisation_backward(const at::Tensor& input, const Layout& layout, const Statistics& statistics,
                                  const Moments& moments, const NormalisedGradient& gradient) {
  const at::AutoDispatchBelowADInplaceOrView plain;
  // share_of() returns the correction for each element: minus the mean of `sum`, times the scale.
  const auto share_of = [&](const at::Tensor& sum) {
    return over_groups(sum, statistics.groups)
        .to(input.scalar_type())
        .mul_(moments.scale)
        .div_(-count_behind(statistics.shape, layout));
  };
  Formula formula;
  const Term x = formula.input();
  const Term mean = formula.input();
  const Term slope = formula.input();
  const Term offset = formula.input();
  const Term values = formula.input();
  const Term scale = formula.input();
  const Term result =
      multiply_add(values, scale, statistics.centres ? multiply_add(x - mean, slope, offset) : x * slope);
  return evaluate(
      formula, layout,
      {input, moments.mean, share_of(gradient.correlation).mul_(moments.scale),
       statistics.centres ? share_of(gradient.sum) : at::Tensor(), gradient.values, moments.scale},
      {{.step = result.index, .into = gradient.may_overwrite ? gradient.values : at::Tensor()}})[0];
}

at::Tensor broadcast_mean(const at::Tensor& input, const Shape& shape) {
  return BroadcastMean::apply(input, shape);
}

}  // namespace lockstep
