#include <ATen/core/Reduction.h>
#include <ATen/ops/binary_cross_entropy.h>
#include <ATen/ops/binary_cross_entropy_with_logits.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <ranges>

#include "base/text.h"
#include "worker/tasks/measures.h"
#include "worker/tasks/model_task.h"
#include "worker/tasks/tasks.h"

namespace lockstep {
namespace {

constexpr std::int64_t kTop = 5;

// Whether an imported model's prediction comes out of a sigmoid, and so is no logit.
bool ends_in_sigmoid(const Model& model, bool returns_loss) {
  Value value = model.evaluation.outputs.at(returns_loss ? 1 : 0);
  for (const Node& node : std::views::reverse(model.evaluation.nodes)) {
    if (node.outputs.empty() || node.outputs.front().index != value.index) continue;
    const auto is_one_of = [&](std::string_view names) {
      return std::ranges::any_of(
          split(names, " "), [&](const std::string& name) { return node.op.starts_with("aten::" + name); });
    };
    if (!is_one_of("squeeze unsqueeze reshape view flatten select alias to.") || node.inputs().empty())
      return is_one_of("sigmoid");
    value = node.inputs().front();
  }
  return false;
}

// One class for each sample, by softmax or by one logit; or any number of classes, by a logit each.
class Classification : public ModelTask {
 public:
  Classification(const Context& context, const OpenSource& open)
      : ModelTask(context, TargetUse::kClasses, open),
        smoothing_(context.config.task().label_smoothing()),
        binary_(input().multi_label()) {
    const Signature* model = signature();
    if (model == nullptr) return;
    if (!model->prediction || model->prediction->shape.size() > 1) {
      throw bad_input(
          "classification needs a model that returns [batch, classes]; see --task regression and --task "
          "custom");
    }
    const bool one_logit = outputs() == 1 && (input().classes() == 2 || context.mode().predicts) && !binary_;
    if (outputs() >= 0 && !one_logit &&
        (binary_ ? outputs() != input().classes() : outputs() < input().classes()))
      throw bad_input("the model has {} outputs, but the data has {} classes", outputs(), input().classes());
    if (model->returns_loss && smoothing_ > 0)
      throw bad_input("--label_smoothing has no effect on a model that returns its own loss");
    binary_ = binary_ || one_logit;
    probabilities_ = binary_ && ends_in_sigmoid(*context.imported, model->returns_loss);
  }

  bool may_lack_labels() const override { return ignores_labels() || ModelTask::may_lack_labels(); }

 private:
  // The trainer's own readers have left out the samples without a label.
  bool ignores_labels() const {
    return input().python() != nullptr && input().target() && !binary_ &&
           (signature() == nullptr || !signature()->returns_loss);
  }

  at::Tensor count(const Tensors& batch) const override {
    return ignores_labels() ? batch.back().ne(kNoTarget).sum() : at::Tensor();
  }

  at::Tensor loss(const at::Tensor& logits, const at::Tensor& labels, bool training) const override {
    const double smoothing = training ? smoothing_ : 0;
    if (!binary_) return summed_cross_entropy(logits, labels, smoothing);
    const at::Tensor wanted =
        (labels.reshape(logits.sizes()).to(logits.scalar_type()) * (1 - smoothing)) + (smoothing / 2);
    // Autocast refuses the first of these.
    const c10::impl::ExcludeDispatchKeyGuard full_precision(c10::autocast_dispatch_keyset);
    return (probabilities_
                ? at::binary_cross_entropy(logits, wanted, {}, at::Reduction::Sum)
                : at::binary_cross_entropy_with_logits(logits, wanted, {}, {}, at::Reduction::Sum)) /
           outputs();
  }

  Tensors measure(const at::Tensor& logits, const at::Tensor& target) const override {
    if (binary_) {
      const at::Tensor right = logits.gt(probabilities_ ? 0.5 : 0)
                                   .eq(target.reshape(logits.sizes()).gt(0.5))
                                   .reshape({-1, outputs()});
      return {right.sum(), right.all(1).sum(), samples_in({logits})};
    }
    const at::Tensor labels = target.dim() > 1 && target.size(1) > 1
                                  ? target.argmax(1)
                                  : target;  // one-hot, for the model's own loss
    const at::Tensor best = std::get<1>(logits.topk(std::min(kTop, logits.size(1)), 1));
    return {logits.argmax(1).eq(labels).sum(), best.eq(labels.unsqueeze(1)).sum(),
            labels.ne(kNoTarget).sum()};
  }

  at::Tensor probabilities(const at::Tensor& logits) const override {
    if (!binary_) return logits.softmax(1);
    const at::Tensor each = (probabilities_ ? logits : logits.sigmoid()).reshape({logits.size(0), -1});
    return input().multi_label() ? each : at::cat({1 - each, each}, 1);
  }
  std::size_t measures() const override { return 3; }

  void report(std::span<const double> sums, double /*samples*/, Evaluation& evaluation) const override {
    const double count = sums[2];
    add_accuracy(evaluation, sums[0], binary_ ? count * static_cast<double>(outputs()) : count);
    if (binary_ && outputs() == 1) return;
    const double second = 100 * sums[1] / count;
    evaluation.metrics.push_back({binary_ ? "exact_match" : "top5_accuracy", second, Goal::kHigher});
    if (binary_ || outputs() > kTop)
      evaluation.summary += fmt::format("  {} {:.2f}%", binary_ ? "all labels right" : "top-5", second);
  }

  double smoothing_;
  bool binary_;  // each output answers yes or no
  bool probabilities_ = false;
};

}  // namespace

std::unique_ptr<Task> make_classification(const Context& context) {
  return std::make_unique<Classification>(context, open_source);
}

std::unique_ptr<Task> make_video_classification(const Context& context) {
  return std::make_unique<Classification>(context, open_clips);
}

}  // namespace lockstep
