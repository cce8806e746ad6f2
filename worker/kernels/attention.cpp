#include "worker/kernels/attention.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_permuted.h>
#include <torch/csrc/autograd/custom_function.h>

#include <cmath>

#include "worker/kernels/attention_head.h"
#include "worker/kernels/elementwise.h"
#include "worker/kernels/products.h"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

Tensors unpacked(at::TensorList operands) {
  return operands.size() == 1 ? operands[0].unbind() : operands.vec();
}

Shape shape_of_scores(const Tensors& qkv) {
  return {qkv[0].size(0), qkv[0].size(1), qkv[0].size(2), qkv[1].size(2)};
}

at::Tensor with_contiguous_rows(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 || tensor.size(-1) == 1 ? tensor : tensor.contiguous();
}

at::Tensor empty_by_token(at::IntArrayRef shape, const at::Tensor& like) {
  return at::empty_permuted(shape, {0, 2, 1, 3}, like.options());
}

struct AttentionSettings : torch::CustomClassHolder {
  double dropout = 0;
  bool causal = false;
  double scale = 1;
  std::uint64_t noise_key = 0;
};

// Returns the heads from number `first` on, counted across the batch, or none unless the tensor holds T.
template <typename T>
attention_head::Heads<T> heads_of(const at::Tensor& tensor, std::int64_t first) {
  if (!tensor.defined() || tensor.scalar_type() != c10::CppTypeToScalarType<std::remove_const_t<T>>())
    return {};
  const auto [sample, head] = std::div(first, tensor.size(1));
  return {{static_cast<T*>(tensor.data_ptr()) + (sample * tensor.stride(0)) + (head * tensor.stride(1)),
           tensor.stride(2)},
          tensor.stride(1)};
}

// Heads that share their keys form one job, unless that would leave threads idle.
std::int64_t heads_per_job(const Tensors& qkv) {
  return qkv[1].size(0) * qkv[1].size(1) >= at::get_num_threads() ? qkv[0].size(1) / qkv[1].size(1) : 1;
}

template <typename T>
std::vector<attention_head::Args<T>> jobs_for(const AttentionSettings& settings, const Tensors& qkv,
                                              const at::Tensor& mask, const at::Tensor& output,
                                              const at::Tensor& normalisers) {
  const Shape scores = shape_of_scores(qkv);
  const std::int64_t heads = heads_per_job(qkv);
  const at::Tensor whole_mask = mask.defined() ? mask.expand(scores) : mask;
  std::vector<attention_head::Args<T>> jobs;
  for (std::int64_t first = 0; first < scores[0] * scores[1]; first += heads) {
    const std::int64_t of_keys = first / (scores[1] / qkv[1].size(1));
    jobs.push_back({.heads = heads,
                    .queries = scores[2],
                    .keys = scores[3],
                    .key_size = qkv[1].size(3),
                    .value_size = qkv[2].size(3),
                    .scale = static_cast<T>(settings.scale),
                    .causal = settings.causal,
                    .dropout = settings.dropout,
                    .noise_key = settings.noise_key,
                    .first_score = first * scores[2] * scores[3],
                    .query = heads_of<const T>(qkv[0], first),
                    .key = heads_of<const T>(qkv[1], of_keys).first,
                    .value = heads_of<const T>(qkv[2], of_keys).first,
                    .seen = heads_of<const bool>(whole_mask, first),
                    .bias = heads_of<const T>(whole_mask, first),
                    .output = heads_of<T>(output, first),
                    .normalisers = heads_of<T>(normalisers, first)});
  }
  return jobs;
}

template <typename Args>
void run_jobs(const std::vector<Args>& jobs, void (*run)(std::span<const Args>)) {
  at::parallel_for(0, std::ssize(jobs), 1, [&](std::int64_t begin, std::int64_t end) {
    run(std::span(jobs).subspan(begin, end - begin));
  });
}

class AttentionNode : public torch::autograd::Function<AttentionNode> {
 public:
  static at::Tensor forward(AutogradContext* autograd, at::TensorList operands,
                            const std::optional<at::Tensor>& given_mask,
                            const c10::intrusive_ptr<AttentionSettings>& settings) {
    const Tensors qkv = unpacked(operands);
    const Shape scores = shape_of_scores(qkv);
    const at::Tensor mask = given_mask.value_or(at::Tensor());
    at::Tensor output = empty_by_token({scores[0], scores[1], scores[2], qkv[2].size(3)}, qkv[0]);
    const at::Tensor normalisers = output.new_empty({scores[0], scores[1], scores[2], 2});
    with_element_type(output, [&]<typename T>(T) {
      run_jobs(jobs_for<T>(*settings, qkv, mask, output, normalisers), attention_head::forward<T>);
    });
    variable_list saved{mask, output, normalisers};
    saved.insert(saved.end(), operands.begin(), operands.end());
    autograd->save_for_backward(saved);
    autograd->saved_data["settings"] = c10::IValue::make_capsule(settings);
    return output;
  }

  static variable_list backward(AutogradContext* autograd, const variable_list& of_output) {
    const auto settings =
        c10::static_intrusive_pointer_cast<AttentionSettings>(autograd->saved_data["settings"].toCapsule());
    const variable_list saved = autograd->get_saved_variables();
    const auto& [mask, output, normalisers] = std::tie(saved[0], saved[1], saved[2]);
    const at::TensorList operands = at::TensorList(saved).slice(3);
    const Tensors qkv = unpacked(operands);
    const at::Tensor gradient = with_contiguous_rows(of_output[0]);
    const std::int64_t heads = heads_per_job(qkv);
    const std::int64_t jobs_per_sample = qkv[0].size(1) / heads;

    variable_list gradients;
    if (operands.size() == 1) gradients.push_back(at::empty_like(operands[0]));
    for (std::size_t i = gradients.size(); i < operands.size(); ++i) {
      Shape shape = qkv[i].sizes().vec();
      if (i > 0) shape[1] = jobs_per_sample;
      gradients.push_back(empty_by_token(shape, gradient));
    }
    const Tensors parts = unpacked(gradients);
    // Autograd sums the scores' gradient to the mask's shape.
    const bool of_mask = mask.defined() && autograd->needs_input_grad(operands.size());
    const at::Tensor of_scores = of_mask ? gradient.new_zeros(shape_of_scores(qkv)) : at::Tensor();
    with_element_type(gradient, [&]<typename T>(T) {
      auto jobs = jobs_for<T>(*settings, qkv, mask, output, normalisers);
      for (std::int64_t i = 0; i < std::ssize(jobs); ++i) {
        jobs[i].gradients = {heads_of<const T>(gradient, i * heads), heads_of<T>(parts[0], i * heads),
                             heads_of<T>(parts[1], i).first, heads_of<T>(parts[2], i).first,
                             heads_of<T>(of_scores, i * heads)};
      }
      run_jobs(jobs, attention_head::backward<T>);
    });
    for (std::size_t i = 1; i < gradients.size() && jobs_per_sample != qkv[1].size(1); ++i)
      gradients[i] = gradients[i].unflatten(1, {qkv[1].size(1), -1}).sum(2);
    gradients.insert(gradients.end(), {of_scores, {}});
    return gradients;
  }
};

}  // namespace

bool suits_attention(const Attention& attention) {
  const auto& [operands, mask, dropout, causal, scale] = attention;
  if (!suits_native_kernels(operands) ||
      (operands.size() == 1 && (operands[0].dim() != 5 || operands[0].size(0) != 3)))
    return false;
  const c10::NoGradGuard only_shapes;
  const Tensors qkv = unpacked(operands);
  if (std::ranges::any_of(
          qkv, [&](const at::Tensor& part) { return part.dim() != 4 || part.size(0) != qkv[0].size(0); }))
    return false;
  const bool mask_fits =
      !mask.defined() ||
      (!causal && (mask.scalar_type() == at::kBool || mask.dtype() == qkv[0].dtype()) && mask.dim() >= 2 &&
       mask.size(-1) == qkv[1].size(2) && at::is_expandable_to(mask.sizes(), shape_of_scores(qkv)));
  return mask_fits && qkv[0].size(3) == qkv[1].size(3) &&
         qkv[1].sizes().slice(0, 3) == qkv[2].sizes().slice(0, 3) && qkv[0].size(1) % qkv[1].size(1) == 0 &&
         dropout >= 0 && dropout < 1;
}

at::Tensor attend(const Attention& attention) {
  Tensors operands;
  for (const at::Tensor& operand : attention.operands)
    operands.push_back(operand.dim() == 5 && !operand.is_non_overlapping_and_dense()
                           ? operand.contiguous()
                           : with_contiguous_rows(operand));
  const auto settings = c10::make_intrusive<AttentionSettings>();
  settings->dropout = attention.dropout;
  settings->causal = attention.causal;
  settings->scale = attention.scale.value_or(1 / std::sqrt(static_cast<double>(operands[0].size(-1))));
  if (attention.dropout > 0) settings->noise_key = draw_noise_key();
  const auto mask =
      attention.mask.defined() ? std::optional(with_contiguous_rows(attention.mask)) : std::nullopt;
  return AttentionNode::apply(at::TensorList(operands), mask, settings);
}

}  // namespace lockstep
