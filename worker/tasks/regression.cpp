#include <fmt/ranges.h>

#include "worker/tasks/model_task.h"
#include "worker/tasks/supervised.h"

namespace lockstep {
namespace {

// The subtraction must never broadcast, since [N] against [N, 1] would compare every pair.
at::Tensor errors(const at::Tensor& prediction, const at::Tensor& target) {
  return prediction - target.reshape(prediction.sizes()).to(prediction.scalar_type());
}

class Regression : public ModelTask {
 public:
  explicit Regression(const Context& context) : ModelTask(context, TargetUse::kNumbers) {
    if (context.mode().predicts) return;
    const Signature* model = signature();
    const auto& target = input().target();
    if (!target) throw bad_input("regression needs data with targets");
    numbers_ = count_elements(target->shape);
    if (model == nullptr) return;
    if (!model->prediction) throw bad_input("the model returns only its loss; pass --task custom");
    const auto squeezed = [](Shape shape) {
      std::erase(shape, 1);
      return shape;
    };
    const auto same = [](std::int64_t given, std::int64_t wanted) { return given < 0 || given == wanted; };
    if (!std::ranges::equal(squeezed(model->prediction->shape), squeezed(target->shape), same))
      throw bad_input("the model predicts {} per sample, but a target is {}", model->prediction->shape,
                      target->shape);
  }

 private:
  at::Tensor loss(const at::Tensor& prediction, const at::Tensor& target, bool /*training*/) const override {
    return errors(prediction, target).square().sum() / numbers_;
  }

  Tensors measure(const at::Tensor& prediction, const at::Tensor& target) const override {
    return {loss(prediction, target, false), errors(prediction, target).abs().sum() / numbers_};
  }
  std::size_t measures() const override { return 2; }

  void report(std::span<const double> sums, double count, Evaluation& evaluation) const override {
    evaluation.metrics.insert(evaluation.metrics.end(), {{"mse", sums[0] / count, Goal::kLower},
                                                         {"mae", sums[1] / count, Goal::kLower}});
    evaluation.summary += fmt::format("  mse {:.4g}  mae {:.4g}", sums[0] / count, sums[1] / count);
  }

  std::int64_t numbers_ = 1;
};

}  // namespace

std::unique_ptr<Task> make_regression(const Context& context) {
  return std::make_unique<Regression>(context);
}

}  // namespace lockstep
