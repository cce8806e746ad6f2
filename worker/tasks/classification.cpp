#include <ATen/core/Reduction.h>
#include <ATen/ops/binary_cross_entropy.h>
#include <ATen/ops/binary_cross_entropy_with_logits.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <ranges>

#include "base/log.h"
#include "base/text.h"
#include "worker/data/mixer.h"
#include "worker/tasks/measures.h"
#include "worker/tasks/model_task.h"
#include "worker/tasks/settings.h"
#include "worker/tasks/tasks.h"

namespace lockstep {
namespace {

constexpr std::int64_t kTop = 5;

// Returns whether an imported model's prediction comes out of a sigmoid, and so is not a logit.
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

// This task gives a sample one class, by softmax or one logit, or any number of classes, by a logit each.
class Classification : public ModelTask {
 public:
  Classification(const Context& context, const OpenSource& open,
                 const std::function<Graph(Graph)>& for_training = {})
      : ModelTask(context, TargetUse::kClasses, open, for_training),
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

 protected:
  bool is_binary() const { return binary_; }

  at::Tensor count(const Batch& batch) const override {
    return ignores_labels() ? batch.tensors.back().ne(kNoTarget).sum() : at::Tensor();
  }

  at::Tensor loss(const at::Tensor& logits, const at::Tensor& labels, bool training) const override {
    const double smoothing = training ? smoothing_ : 0;
    if (!binary_) return summed_cross_entropy(logits, labels, smoothing);
    const at::Tensor wanted =
        (labels.reshape(logits.sizes()).to(logits.scalar_type()) * (1 - smoothing)) + (smoothing / 2);
    // Autocast refuses binary_cross_entropy.
    const c10::impl::ExcludeDispatchKeyGuard full_precision(c10::autocast_dispatch_keyset);
    return (probabilities_
                ? at::binary_cross_entropy(logits, wanted, {}, at::Reduction::Sum)
                : at::binary_cross_entropy_with_logits(logits, wanted, {}, {}, at::Reduction::Sum)) /
           outputs();
  }

 private:
  // Only Python data has ignored labels, since the native readers leave out the samples without a label.
  bool ignores_labels() const {
    return input().python() != nullptr && input().target() && !binary_ &&
           (signature() == nullptr || !signature()->returns_loss);
  }

  Tensors measure(const at::Tensor& logits, const at::Tensor& target) const override {
    if (binary_) {
      const at::Tensor right = logits.gt(probabilities_ ? 0.5 : 0)
                                   .eq(target.reshape(logits.sizes()).gt(0.5))
                                   .reshape({-1, outputs()});
      return {right.sum(), right.all(1).sum(), samples_in({.tensors = {logits}})};
    }
    const at::Tensor labels = target.dim() > 1 && target.size(1) > 1
                                  ? target.argmax(1)
                                  : target;  // A model's own loss may take one-hot targets.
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
  bool binary_;  // In a binary task, each output answers yes or no.
  bool probabilities_ = false;
};

// Only cross-entropy defines what a mixed label costs.
Logits logits_of_loss(Graph training) {
  std::optional<Logits> logits = logits_of_plain_loss(std::move(training));
  if (!logits)
    throw bad_input(
        "--mixup and --cutmix need a model without a loss of its own, or one whose loss is a mean "
        "cross-entropy without class weights");
  return std::move(*logits);
}

// MixedClassification trains on mixed pairs of samples, and evaluates on plain ones.
class MixedClassification : public Classification {
 public:
  MixedClassification(const Context& context, const OpenSource& open, MixingSettings settings)
      : Classification(context, open,
                       [](Graph training) { return logits_of_loss(std::move(training)).graph; }),
        mixer_(input().dataset(Split::kTrain), std::move(settings), input().inputs()[0].shape,
               input().row_axis()),
        smoothing_(signature() != nullptr && signature()->returns_loss
                       ? logits_of_loss(context.imported->training).label_smoothing
                       : context.config.task().label_smoothing()) {
    const TaskConfig& task = context.config.task();
    log::info("samples are mixed in pairs, with alphas of {:g} for mixup and {:g} for CutMix",
              fmt::join(task.mixup(), ", "), fmt::join(task.cutmix(), ", "));
  }

  const Dataset& dataset(Split split) const override {
    return split == Split::kTrain ? mixer_.dataset() : input().dataset(split);
  }

  void train(Step& step) override {
    const auto labelled = [this](const Batch& batch) {
      return is_binary() ? at::Tensor() : batch[kFirstTarget].ne(kNoTarget).sum();
    };
    const Count total = step.count(labelled, Step::IfNone::kChangeNothing);
    step.update(learner(), [&](const Batch& batch, int chunk) {
      const int size = learner().store.members() / learner().store.vmap_chunks();
      const bool stacked = mixer_.differs_by_member() && size > 1;
      std::vector<LossTerms> losses;
      int member = chunk * size;
      for (const Tensors& outputs : learner().train(chunk, mixed_inputs(batch, member, stacked ? size : 1),
                                                    stacked ? Feed::kPerMember : Feed::kShared))
        losses.push_back({{mixed_loss(upcast(outputs[0]), batch, member++), total}});
      return losses;
    });
  }

 private:
  // For several members, each input is [members, ...].
  Tensors mixed_inputs(const Batch& batch, int first_member, int members) const {
    const auto prepared = [&](MixedField field) {
      return input().prepare({batch[field], batch[kFirstTarget]}, Split::kTrain,
                             learner().store.channels_last());
    };
    const Sample first = prepared(kFirstInput);
    const at::Tensor partners = prepared(kPartnerInput).inputs[0];
    std::vector<Tensors> by_input;
    for (int member = first_member; member < first_member + members; ++member) {
      Tensors inputs = arranged({{mixer_.mixed(first.inputs[0], partners, batch, member)}, first.target});
      if (members == 1) return inputs;
      by_input.resize(inputs.size());
      for (std::size_t i = 0; i < inputs.size(); ++i) by_input[i].push_back(inputs[i]);
    }
    Tensors stacks;
    for (const Tensors& each : by_input) stacks.push_back(at::stack(each));
    return stacks;
  }

  at::Tensor mixed_loss(const at::Tensor& logits, const Batch& batch, int member) const {
    const at::Tensor weights = mixer_.label_weights(batch, member).to(logits.scalar_type());
    if (is_binary()) {
      const auto wanted = [&](MixedField field) {
        return batch[field].reshape({logits.size(0), outputs()}).to(logits.scalar_type());
      };
      return loss(logits, wanted(kPartnerTarget).lerp(wanted(kFirstTarget), weights.unsqueeze(1)), true);
    }
    const auto each = [&](MixedField field) {
      return at::cross_entropy_loss(logits, batch[field].flatten(), {}, at::Reduction::None, kNoTarget,
                                    smoothing_);
    };
    return each(kPartnerTarget).lerp(each(kFirstTarget), weights).sum();
  }

  Mixer mixer_;
  double smoothing_;
};

std::unique_ptr<Task> make_classifier(const Context& context, const OpenSource& open) {
  if (auto mixing = mixing_settings(context))
    return std::make_unique<MixedClassification>(context, open, std::move(*mixing));
  return std::make_unique<Classification>(context, open);
}

}  // namespace

std::unique_ptr<Task> make_classification(const Context& context) {
  return make_classifier(context, open_source);
}

std::unique_ptr<Task> make_video_classification(const Context& context) {
  return make_classifier(context, open_clips);
}

}  // namespace lockstep
