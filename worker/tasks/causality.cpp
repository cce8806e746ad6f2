#include "worker/tasks/causality.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones_like.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "worker/compile/executable.h"

namespace lockstep {
namespace {

constexpr double kRoundingShare = 1e-5;  // of the largest logit

Tensors archived_tensors(const Model& model) {
  Tensors tensors;
  for (const auto& [name, value] : model.evaluation.tensors) {
    const TensorSpec& spec = *std::ranges::find(model.tensors, name, &TensorSpec::name);
    const at::Tensor stored = to_tensor(spec.stored.value_or(Array{.shape = {0}}));
    const bool keeps_type =
        spec.role == TensorSpec::Role::kConstant || spec.role == TensorSpec::Role::kCounter;
    tensors.push_back(keeps_type ? stored : stored.to(at::kFloat));
  }
  return tensors;
}

}  // namespace

bool sees_later_tokens(const Model& model, std::int64_t length, std::int64_t ids) {
  // Noise would look the same.
  if (!model.signature || length < 2 || draws_noise(model.evaluation)) return false;
  const c10::AutoGradMode no_grad(false);
  const std::int64_t shared = length / 2;
  const at::Tensor rows = at::arange(length).repeat({2, 1});
  rows[1].narrow(0, shared, length - shared).mul_(2).add_(1);
  Tensors inputs;
  for (const IoSpec& input : model.signature->inputs) {
    const at::Tensor values = inputs.empty() ? rows.remainder(ids) : at::ones_like(rows);
    inputs.push_back(values.to(is_floating(input.type) ? at::kFloat : scalar_type(input.type)));
  }
  const auto executable = compile(model.evaluation, {.weights = at::kFloat});
  const at::Tensor logits =
      executable->run(archived_tensors(model), inputs, Feed::kShared, [](const Node&, const Stack&) {})[0][0]
          .narrow(1, 0, shared);
  return (logits[0] - logits[1]).abs().max().item<double>() >
         kRoundingShare * logits.abs().max().item<double>();
}

}  // namespace lockstep
