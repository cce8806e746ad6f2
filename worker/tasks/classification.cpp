#include "worker/tasks/measures.h"
#include "worker/tasks/model_task.h"
#include "worker/tasks/tasks.h"

namespace lockstep {
namespace {

constexpr std::int64_t kTop = 5;

class Classification : public ModelTask {
 public:
  Classification(const Context& context, const OpenSource& open)
      : ModelTask(context, TargetUse::kClasses, open), smoothing_(context.config.task().label_smoothing()) {
    const Signature* model = signature();
    if (model == nullptr) return;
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
    return summed_cross_entropy(logits, labels, training ? smoothing_ : 0);
  }

  Tensors measure(const at::Tensor& logits, const at::Tensor& labels) const override {
    const at::Tensor best = std::get<1>(logits.topk(std::min(kTop, logits.size(1)), 1));
    return {logits.argmax(1).eq(labels).sum(), best.eq(labels.unsqueeze(1)).sum()};
  }
  std::size_t measures() const override { return 2; }

  void report(std::span<const double> sums, double count, Evaluation& evaluation) const override {
    const double top5 = 100 * sums[1] / count;
    add_accuracy(evaluation, sums[0], count);
    evaluation.metrics.push_back({"top5_accuracy", top5, Goal::kHigher});
    if (outputs() > kTop) evaluation.summary += fmt::format("  top-5 {:.2f}%", top5);
  }

  double smoothing_;
};

}  // namespace

std::unique_ptr<Task> make_classification(const Context& context) {
  return std::make_unique<Classification>(context, open_source);
}

std::unique_ptr<Task> make_video_classification(const Context& context) {
  return std::make_unique<Classification>(context, open_clips);
}

}  // namespace lockstep
