#pragma once

#include "worker/python/script.h"
#include "worker/step/learner.h"
#include "worker/tasks/context.h"

namespace lockstep {

// Returns the flags of the settings that each of a script's learners may have for itself.
const std::vector<std::string>& learner_flags();

// This learner trains the parameters of a Python module where they are.
class ModuleLearner : public Learner {
 public:
  static std::unique_ptr<ModuleLearner> make(const Context& context, const ModuleSpec& module);
  ModuleLearner(const ModelSpec& model, const LearnerSetup& setup, const ModuleSpec& module,
                std::shared_ptr<const Config> config);

  // Multiplies a member's summed gradients, to correct the divisor or the loss scale that backward had.
  void scale_gradients(int member, double factor) const;
  // Checks the summed gradients, and updates the weights unless a torch.optim optimizer is to. `losses` is
  // [slices, members]. Returns each member's status. Collective.
  std::vector<StepStatus> update(const at::Tensor& losses, const at::Tensor& labelled);
  // Returns each parameter with its summed gradient, which is undefined if no rank has used the parameter.
  std::vector<std::pair<at::Tensor, at::Tensor>> summed_gradients(int member) const;
  // Exchanges the weights with their moving average, if there is one.
  void swap_average();

  // Returns the learner's own settings by flag, for a resume to compare.
  std::map<std::string, std::string> settings() const;

 private:
  Rank rank_;
  std::shared_ptr<const Config> config_;  // The optimizer refers to this configuration.
  bool has_torch_optimizer_;
};

}  // namespace lockstep
