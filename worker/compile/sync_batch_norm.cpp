#include "worker/compile/sync_batch_norm.h"

#include <ATen/ops/stack.h>
#include <ATen/ops/var_mean.h>
#include <torch/csrc/autograd/custom_function.h>

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// These are argument positions in aten::batch_norm's schema.
constexpr std::size_t kTrainingArgument = 5;
constexpr std::size_t kMomentumArgument = 6;
constexpr std::size_t kEpsArgument = 7;

// ChannelSums sums per-channel values of an [N, C, ...] tensor over the ranks, in float64.
struct ChannelSums : torch::CustomClassHolder {
  ChannelSums(SumOverRanks over_all, const at::Tensor& input)
      : sum(std::move(over_all)), shape(input.dim(), 1) {
    shape[1] = input.size(1);
    for (std::int64_t d = 0; d < input.dim(); ++d) {
      if (d != 1) others.push_back(d);
    }
  }

  Tensors over_ranks(const Tensors& rows) const {
    const at::Tensor all = at::stack(rows).to(at::kDouble);
    sum(all);
    return all.unbind();
  }

  at::Tensor spread(const at::Tensor& per_channel, const at::Tensor& like) const {
    return per_channel.to(like.scalar_type()).view(shape);
  }

  SumOverRanks sum;
  Shape shape;
  Shape others;
};

struct Running {
  at::Tensor mean;
  at::Tensor variance;
  double momentum;
};

// Standardise computes (x - mean) / std. Weight and bias stay outside, as ordinary operators: their gradients
// are sums over samples like any other, and the reducer adds them up.
class Standardise : public torch::autograd::Function<Standardise> {
 public:
  static at::Tensor forward(AutogradContext* autograd, const at::Tensor& x, const SumOverRanks& sum,
                            const Running& running, double eps) {
    const auto sums = c10::make_intrusive<ChannelSums>(sum, x);
    const std::int64_t local_count = x.numel() / x.size(1);
    const at::Tensor zeros = x.new_zeros({x.size(1)}, at::kDouble);
    at::Tensor local_mean = zeros;
    at::Tensor local_variance = zeros;
    if (local_count > 0)
      std::tie(local_variance, local_mean) = at::var_mean(x, sums->others, /*unbiased=*/false);
    // The variance is centred within a rank and combined in float64, so a large mean costs no precision.
    local_mean = local_mean.to(at::kDouble);
    const Tensors total = sums->over_ranks({zeros + local_count, local_mean * local_count,
                                            (local_mean.square() + local_variance) * local_count});
    const at::Tensor& count = total[0];
    const at::Tensor mean = total[1] / count;
    const at::Tensor variance = ((total[2] / count) - mean.square()).clamp_min(0);
    if (running.mean.defined()) {
      running.mean.lerp_(mean.to(running.mean.scalar_type()), running.momentum);
      running.variance.lerp_((variance * count / (count - 1)).to(running.variance.scalar_type()),
                             running.momentum);
    }

    const at::Tensor inverse_std = (variance + eps).rsqrt();
    at::Tensor standard = (x - sums->spread(mean, x)).mul_(sums->spread(inverse_std, x));
    autograd->save_for_backward({standard, inverse_std, count});
    autograd->saved_data["sums"] = c10::IValue::make_capsule(sums);
    return standard;
  }

  static variable_list backward(AutogradContext* autograd, const variable_list& gradients) {
    const auto sums =
        c10::static_intrusive_pointer_cast<ChannelSums>(autograd->saved_data["sums"].toCapsule());
    const variable_list saved = autograd->get_saved_variables();
    const at::Tensor& standard = saved[0];
    const at::Tensor& gradient = gradients[0];
    const Tensors total =
        sums->over_ranks({gradient.sum(sums->others), (gradient * standard).sum(sums->others)});
    const at::Tensor centred = gradient - sums->spread(total[0] / saved[2], gradient);
    return {centred.addcmul_(standard, sums->spread(total[1] / saved[2], gradient), -1)
                .mul_(sums->spread(saved[1], gradient)),
            {},
            {},
            {}};
  }
};

}  // namespace

Graph with_sync_batch_norm(Graph graph) {
  for (Node& node : graph.nodes) {
    if (node.op == "aten::batch_norm" && std::get<bool>(node.arguments.at(kTrainingArgument)))
      node.op = kSyncBatchNorm;
  }
  return graph;
}

Operator sync_batch_norm(SumOverRanks sum) {
  Operator op = operator_of({"aten::batch_norm"});
  op.call = [sum = std::move(sum)](Stack& stack) {
    const auto tensor = [&](std::size_t i) {
      return stack[i].isTensor() ? stack[i].toTensor() : at::Tensor();
    };
    const at::Tensor input = tensor(0);
    const at::Tensor weight = tensor(1);
    const at::Tensor bias = tensor(2);
    const Running running{tensor(3), tensor(4), stack[kMomentumArgument].toDouble()};

    const at::Tensor standard =
        Standardise::apply(upcast(input), sum, running, stack[kEpsArgument].toDouble());

    // The result is a new tensor, since the next operator may overwrite it and backward needs `standard`.
    const Shape shape = ChannelSums(sum, input).shape;
    const at::Tensor scaled = weight.defined() ? standard * weight.view(shape) : standard.clone();
    stack = {(bias.defined() ? scaled.add_(bias.view(shape)) : scaled).to(input.scalar_type())};
  };
  return op;
}

}  // namespace lockstep
