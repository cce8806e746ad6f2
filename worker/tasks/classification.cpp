#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <fmt/ranges.h>

#include "worker/tasks/model_task.h"
#include "worker/tasks/supervised.h"

namespace lockstep {
namespace {

constexpr std::int64_t kNoIgnoredLabel = -100;  // PyTorch's default
constexpr std::int64_t kTop = 5;

class Classification : public ModelTask {
 public:
  explicit Classification(const Context& context)
      : ModelTask(context, TargetUse::kClasses), smoothing_(context.config.task().label_smoothing()) {
    const auto& model = signature();
    if (!model) return;
    if (!model->prediction || model->prediction->shape.size() != 1) {
      throw bad_input(
          "classification needs a model that returns [batch, classes]; see --task regression and --task "
          "custom");
    }
    if (outputs() >= 0 && outputs() < input().classes())
      throw bad_input("the model has {} outputs, but the data has {} classes", outputs(), input().classes());
    if (model->returns_loss && smoothing_ > 0)
      throw bad_input("--label_smoothing has no effect on a model that returns its own loss");
  }

 private:
  at::Tensor loss(const at::Tensor& logits, const at::Tensor& labels, bool training) const override {
    return at::cross_entropy_loss(logits, labels, /*weight=*/{}, at::Reduction::Sum, kNoIgnoredLabel,
                                  training ? smoothing_ : 0);
  }

  Tensors measure(const at::Tensor& logits, const at::Tensor& labels) const override {
    const at::Tensor best = std::get<1>(logits.topk(std::min(kTop, logits.size(1)), 1));
    return {logits.argmax(1).eq(labels).sum(), best.eq(labels.unsqueeze(1)).sum()};
  }
  std::size_t measures() const override { return 2; }

  void report(std::span<const double> sums, double count, Evaluation& evaluation) const override {
    const auto correct = static_cast<std::int64_t>(sums[0]);
    const double accuracy = 100 * sums[0] / count;
    const double top5 = 100 * sums[1] / count;
    evaluation.metrics.insert(evaluation.metrics.end(),
                              {{"correct", correct}, {"accuracy", accuracy}, {"top5_accuracy", top5}});
    evaluation.summary += fmt::format("  correct {}/{:.0f} ({:.2f}%)", correct, count, accuracy);
    if (outputs() > kTop) evaluation.summary += fmt::format("  top-5 {:.2f}%", top5);
    evaluation.accuracy = evaluation.score = accuracy;
  }

  double smoothing_;
};

}  // namespace

std::unique_ptr<Task> make_classification(const Context& context) {
  return std::make_unique<Classification>(context);
}

}  // namespace lockstep
