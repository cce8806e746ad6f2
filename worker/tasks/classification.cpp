#include "worker/tasks/classification.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/stack.h>

#include "base/names.h"
#include "worker/tasks/image_input.h"

namespace lockstep {
namespace {

at::Tensor summed_cross_entropy(const at::Tensor& logits, const at::Tensor& labels) {
  // A sum over a large batch can overflow 16 bits.
  const at::Tensor wide = logits.element_size() < 4 ? logits.to(at::kFloat) : logits;
  return at::cross_entropy_loss(wide, labels, /*weight=*/{}, at::Reduction::Sum);
}

class Classification : public Task {
 public:
  Classification(const Context& context, const Registry::ModelEntry& model)
      : images_(context), learner_(model.make({context.config.task(), images_.classes()}), context) {}

  const Dataset& dataset(Split split) const override { return images_.dataset(split); }
  std::vector<Learner*> learners() override { return {&learner_}; }

  void train(Step& step) override {
    step.update(learner_, [&](const Tensors& batch) -> std::vector<LossTerm> {
      const at::Tensor logits = learner_.replica.train({images_.prepare(batch[0], Split::kTrain)}).front();
      return {{summed_cross_entropy(logits, batch[1]), static_cast<double>(step.global_size())}};
    });
  }

  at::Tensor evaluate(const Tensors& batch, Split split) override {
    const at::Tensor logits = learner_.replica.evaluate({images_.prepare(batch[0], split)}).front();
    const at::Tensor loss = summed_cross_entropy(logits, batch[1]).to(at::kDouble);
    return at::stack(
        {loss, logits.argmax(1).eq(batch[1]).sum(at::kDouble), loss.new_full({}, logits.size(0))});
  }

  std::size_t evaluation_sums() const override { return 3; }

  Evaluation summarise(std::span<const double> sums) const override {
    const double loss = sums[0] / sums[2];
    const double accuracy = 100 * sums[1] / sums[2];
    const auto correct = static_cast<std::int64_t>(sums[1]);
    const auto count = static_cast<std::int64_t>(sums[2]);
    return {
        .metrics = {{"loss", loss}, {"count", count}, {"correct", correct}, {"accuracy", accuracy}},
        .summary = fmt::format("test loss {:.4f}  correct {}/{} ({:.2f}%)", loss, correct, count, accuracy),
        .accuracy = accuracy};
  }

 private:
  ImageInput images_;
  Learner learner_;
};

}  // namespace

std::unique_ptr<Task> make_classification(const Context& context) {
  return std::make_unique<Classification>(
      context, find_named(context.registry.models, "model", context.config.task().model()));
}

}  // namespace lockstep
