#include "worker/tasks/causality.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>

#include "base/input_file.h"
#include "worker/compile/executable.h"

namespace lockstep {
namespace {

constexpr double kRoundingShare = 1e-5;  // relative to the largest logit

// An ArchivedModel runs the evaluation graph on the archive's tensors, in place.
class ArchivedModel {
 public:
  explicit ArchivedModel(const Model& model) : model_(model) {
    CompileOptions options{.weights = at::kFloat};
    for (const auto& [name, value] : model.evaluation.tensors) {
      const TensorSpec& spec = *std::ranges::find(model.tensors, name, &TensorSpec::name);
      // A tensor without stored values belongs to an adapter, which sees one token at a time.
      tensors_.push_back(spec.stored ? read_only_tensor(*spec.stored) : at::zeros(spec.shape));
      const bool keeps_type =
          spec.role == TensorSpec::Role::kConstant || spec.role == TensorSpec::Role::kCounter;
      if (!keeps_type && tensors_.back().scalar_type() != at::kFloat) options.half.insert(name);
    }
    executable_ = compile(model.evaluation, options);
  }

  // Returns the logits of the first `positions` of one row of ids.
  at::Tensor logits(const std::vector<IoSpec>& specs, const at::Tensor& ids, std::int64_t positions) const {
    Tensors inputs;
    for (const IoSpec& input : specs) {
      const at::Tensor values = inputs.empty() ? ids : at::ones_like(ids);
      inputs.push_back(
          values.to(is_floating(input.type) ? at::kFloat : scalar_type(input.type)).unsqueeze(0));
    }
    const auto outputs = executable_->run(tensors_, inputs, Feed::kShared, [](const Node&, const Stack&) {});
    for (const TensorSpec& spec : model_.tensors) {
      if (spec.stored) drop_pages({spec.stored->bytes, spec.stored->owner});
    }
    return outputs[0][0].narrow(1, 0, positions).clone();
  }

 private:
  const Model& model_;
  Tensors tensors_;
  std::unique_ptr<Executable> executable_;
};

}  // namespace

bool sees_later_tokens(const Model& model, std::int64_t length, std::int64_t ids) {
  // Random noise would look like a dependence on later tokens.
  if (!model.signature || length < 2 || draws_noise(model.evaluation)) return false;
  const c10::AutoGradMode no_grad(false);
  const std::int64_t shared = length / 2;
  const ArchivedModel archived(model);
  const at::Tensor row = at::arange(length);
  const at::Tensor first = archived.logits(model.signature->inputs, row.remainder(ids), shared);
  row.narrow(0, shared, length - shared).mul_(2).add_(1);
  const at::Tensor change = archived.logits(model.signature->inputs, row.remainder(ids), shared).sub_(first);
  return change.abs_().max().item<double>() > kRoundingShare * first.abs_().max().item<double>();
}

}  // namespace lockstep
