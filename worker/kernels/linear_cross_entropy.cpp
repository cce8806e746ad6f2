#include "worker/kernels/linear_cross_entropy.h"

#include <ATen/OpMathType.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/_log_softmax_backward_data.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/nll_loss_backward.h>
#include <ATen/ops/nll_loss_forward.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>

#include "loader/sample_order.h"
#include "worker/core/tensors.h"
#include "worker/kernels/cross_entropy.h"
#include "worker/kernels/linear.h"
#include "worker/kernels/products.h"
#include "worker/kernels/row_entropy.h"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Each chunk reads the layer's weights twice and adds to their gradient. This many rows amortise that cost.
constexpr std::int64_t kLeastCpuRows = 256;
constexpr std::int64_t kLeastGpuRows = 1024;
constexpr std::int64_t kCpuChunkLogits = std::int64_t{1} << 22;
constexpr std::int64_t kGpuChunkLogits = std::int64_t{1} << 26;

// Returns the summed loss as cross_entropy_loss does. With `differentiate`, `logits` become their gradient.
at::Tensor loss_of_chunk(at::Tensor& logits, const at::Tensor& labels, const OutputLayer& layer,
                         bool differentiate) {
  const double smoothing = layer.label_smoothing;
  if (differentiate && !layer.class_weights.defined() && smoothing == 0 && suits_wide_cross_entropy(logits) &&
      labels.scalar_type() == at::kLong &&
      !labels.lt(0).logical_or(labels.eq(layer.ignored_label)).any().item<bool>())
    return wide_cross_entropy_in_place(logits, labels);

  const at::Tensor scores = std::exchange(logits, {}).log_softmax(1);
  const at::Tensor weights = layer.class_weights.defined() ? layer.class_weights.to(scores.scalar_type())
                                                           : scores.new_ones({scores.size(1)});
  auto [loss, total_weight] =
      at::nll_loss_forward(scores, labels, weights, at::Reduction::Sum, layer.ignored_label);
  const at::Tensor spread = labels.ne(layer.ignored_label).to(scores.scalar_type()) *
                            (smoothing / static_cast<double>(scores.size(1)));
  if (smoothing > 0) loss = (loss * (1 - smoothing)) - (scores.mv(weights) * spread).sum();
  if (!differentiate) return loss;

  const at::Tensor of_scores =
      at::nll_loss_backward(scores.new_full({}, 1 - smoothing), scores, labels, weights, at::Reduction::Sum,
                            layer.ignored_label, total_weight);
  if (smoothing > 0) of_scores.addr_(spread, weights, 1, -1);
  logits = at::_log_softmax_backward_data(of_scores, scores, 1, scores.scalar_type());
  return loss;
}

bool suits_row_entropy(const at::Tensor& labels, const OutputLayer& layer) {
  return layer.weight.is_cuda() && layer.weight.scalar_type() != at::kDouble &&
         layer.logits_type.value_or(at::kFloat) == at::kFloat && !layer.class_weights.defined() &&
         layer.label_smoothing == 0 && labels.scalar_type() == at::kLong;
}

// Works like loss_of_chunk() on padded logits, and leaves them in their original type.
at::Tensor gpu_loss_of_chunk(const at::Tensor& logits, const at::Tensor& labels, std::int64_t classes,
                             std::int64_t ignored_label) {
  const at::Tensor losses = logits.new_empty({logits.size(0)}, at::kFloat);
  const at::Tensor dense = labels.contiguous();
  using enum RowEntropyArgs::Type;
  const auto type = logits.scalar_type() == at::kBFloat16 ? kBFloat16
                    : logits.scalar_type() == at::kHalf   ? kFloat16
                                                          : kFloat32;
  cuda_row_entropy({type, logits.data_ptr(), logits.size(0), logits.size(1), classes,
                    dense.const_data_ptr<std::int64_t>(), ignored_label, losses.data_ptr<float>()},
                   current_cuda_stream());
  return losses.sum();
}

class LinearCrossEntropy : public torch::autograd::Function<LinearCrossEntropy> {
 public:
  // The layer's weight and bias are passed twice, since autograd does not look into a struct.
  static at::Tensor forward(AutogradContext* autograd, const at::Tensor& hidden, const at::Tensor& weight,
                            const std::optional<at::Tensor>& /*bias*/, const at::Tensor& labels,
                            const OutputLayer& layer, std::int64_t classes, std::int64_t chunks,
                            bool with_gradients, const std::optional<at::Tensor>& likeliest) {
    const auto zeros_for = [&](const at::Tensor& input) {
      const bool wanted = with_gradients && input.defined() && input.requires_grad();
      return wanted ? input.new_zeros(input.sizes(), at::toOpMathType(input.scalar_type())) : at::Tensor();
    };
    const Tensors gradients{zeros_for(hidden), zeros_for(weight), zeros_for(layer.bias)};
    const bool differentiate = std::ranges::any_of(gradients, &at::Tensor::defined);

    at::Tensor total;
    for (std::int64_t first = 0; const at::Tensor& rows : hidden.tensor_split(chunks)) {
      const auto chunk_of = [&, begin = std::exchange(first, first + rows.size(0))](const at::Tensor& all) {
        return all.narrow(0, begin, rows.size(0));
      };
      at::Tensor logits = logits_of(rows, weight, layer.bias);
      if (likeliest) chunk_of(*likeliest).copy_(logits.narrow(1, 0, classes).argmax(1));
      at::Tensor loss;
      if (suits_row_entropy(labels, layer)) {
        loss = gpu_loss_of_chunk(logits, chunk_of(labels), classes, layer.ignored_label);
      } else {
        logits = layer.logits_type ? logits.to(*layer.logits_type) : upcast(logits);
        loss = loss_of_chunk(logits, chunk_of(labels), layer, differentiate);
      }
      total = total.defined() ? total + loss : loss;
      if (!differentiate) continue;
      logits = logits.to(weight.scalar_type());
      if (gradients[0].defined()) add_product(chunk_of(gradients[0]), logits, weight);
      if (gradients[1].defined()) add_product(gradients[1], logits.t(), rows);
      if (gradients[2].defined())
        gradients[2].add_(logits.sum(0, /*keepdim=*/false, gradients[2].scalar_type()));
    }
    for (std::size_t i = 0; i < gradients.size(); ++i) autograd->saved_data[std::to_string(i)] = gradients[i];
    return total;
  }

  static variable_list backward(AutogradContext* autograd, const variable_list& factor) {
    variable_list gradients(9);
    for (const std::size_t i : {0, 1, 2}) {
      const at::Tensor unscaled = std::move(autograd->saved_data.at(std::to_string(i))).toTensor();
      if (unscaled.defined()) gradients[i] = unscaled.mul_(factor[0]);
    }
    return gradients;
  }

 private:
  static at::Tensor logits_of(const at::Tensor& rows, const at::Tensor& weight, const at::Tensor& bias) {
    if (!suits_linear(rows, {weight, bias})) return at::linear(rows, weight, bias);
    at::Tensor logits = rows.new_empty({rows.size(0), weight.size(0)});
    multiply_into(logits, rows, weight.t(), {.bias = bias});
    return logits;
  }

  // Under mixed precision the sum is float32. A float16 product must be computed in float32 too: it is not
  // yet divided by the number of labels, and no loss scale could keep it from overflowing.
  static void add_product(at::Tensor sum, const at::Tensor& left, const at::Tensor& right) {
    if (suits_native_kernels({sum, left, right}))
      return multiply_into(sum, left, right, {.accumulates = true});
    if (sum.scalar_type() == left.scalar_type()) {
      sum.addmm_(left, right);
    } else if (sum.is_cuda() && (left.scalar_type() == at::kHalf || cuda_upcasts_bfloat16())) {
      at::addmm_out(sum, sum, left, right, sum.scalar_type());
    } else if (left.scalar_type() == at::kHalf) {
      sum.addmm_(upcast(left), upcast(right));
    } else {
      sum.add_(left.mm(right));
    }
  }
};

}  // namespace

std::int64_t rows_per_chunk(std::int64_t classes, at::Device device) {
  classes = std::max<std::int64_t>(classes, 1);
  return device.is_cpu() ? std::max(kLeastCpuRows, kCpuChunkLogits / classes)
                         : std::max(kLeastGpuRows, kGpuChunkLogits / classes);
}

at::Tensor linear_cross_entropy(at::Tensor hidden, const at::Tensor& labels, OutputLayer layer,
                                std::int64_t most_rows, const std::optional<at::Tensor>& likeliest) {
  TORCH_CHECK(labels.numel() == hidden.size(0), "there are ", labels.numel(), " labels for ", hidden.size(0),
              " rows of logits");
  // The cast happens once here, since autocast would convert the weights again for each chunk.
  if (const at::DeviceType device = hidden.device().type(); at::autocast::is_autocast_enabled(device)) {
    for (at::Tensor* input : {&hidden, &layer.weight, &layer.bias})
      *input = at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), *input, device);
  }
  const c10::impl::ExcludeDispatchKeyGuard as_given(c10::autocast_dispatch_keyset);

  const std::int64_t classes = layer.weight.size(0);
  if (suits_row_entropy(labels, layer) && classes % kLogitsPadding != 0) {
    const std::int64_t padding = kLogitsPadding - (classes % kLogitsPadding);
    layer.weight = at::constant_pad_nd(layer.weight, {0, 0, 0, padding});
    if (layer.bias.defined()) layer.bias = at::constant_pad_nd(layer.bias, {0, padding});
  }
  const std::int64_t chunks = std::max<std::int64_t>(1, divide_up(hidden.size(0), most_rows));
  const auto bias = layer.bias.defined() ? std::optional(layer.bias) : std::nullopt;
  return LinearCrossEntropy::apply(hidden, layer.weight, bias, labels, layer, classes, chunks,
                                   c10::GradMode::is_enabled(), likeliest);
}

}  // namespace lockstep
