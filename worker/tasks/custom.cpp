#include <stdexcept>

#include "worker/tasks/model_task.h"
#include "worker/tasks/supervised.h"

namespace lockstep {
namespace {

class Custom : public ModelTask {
 public:
  explicit Custom(const Context& context)
      : ModelTask(context, TargetUse::kAsStored, open_source, {}, /*measures_prediction=*/false) {}

 private:
  at::Tensor loss(const at::Tensor& /*prediction*/, const at::Tensor& /*target*/,
                  bool /*training*/) const override {
    throw std::logic_error("the model returns its own loss");
  }
};

}  // namespace

std::unique_ptr<Task> make_custom(const Context& context) {
  if (context.signature() == nullptr || !(context.signature()->returns_loss || context.mode().predicts))
    throw bad_input(
        "--task custom needs a --model whose first output is its loss; pass loss= to lockstep.export");
  return std::make_unique<Custom>(context);
}

}  // namespace lockstep
