#pragma once

#include "worker/python/module_learner.h"
#include "worker/step/python_task.h"

namespace lockstep {

// StepValues are what a script logs for one step.
struct StepValues {
  std::vector<NamedValues> by_member;
  std::vector<NamedValues> evaluations;
  bool has_user_values = false;
};

// Python has read a StreamBatch from its streams, for the step that is about to begin.
struct StreamBatch {
  std::int64_t samples = 0;
  bool ends_epoch = false;
};

// This task joins a Python script to the training loop. The script computes each update's gradients through
// the learners' reducers, and the task keeps the account of the step.
class ScriptTask : public PythonTask {
 public:
  ScriptTask(const Context& context, Script script);

  const Dataset& dataset(Split split) const override {
    return *datasets_.at(static_cast<std::size_t>(split));
  }
  std::vector<Learner*> learners() override;
  Statefuls statefuls() override;
  std::unique_ptr<Stepper> make_stepper(const SampleOrder& order, Cursor start) override;
  std::optional<Evaluations> evaluate_samples(std::int64_t samples, bool is_trial) override;
  bool has_user_metrics() const override { return script_.has_metrics; }

  ModuleLearner& learner(int index) const { return *learners_.at(index); }
  // These three take the learners that share one backward through a slice, as Reducer describes. The first
  // one's reducer runs that backward, and the others find their gradients at the slice's end.
  void begin_slice(const std::vector<int>& indices) const;
  void backward(int first, const at::Tensor& loss, int member, bool is_last) const;
  void end_slice(const std::vector<int>& indices, std::int64_t slice) const;
  // Updates the learners from their summed gradients. `losses`
  // has each slice's part of each member's loss. A member's gradients are first multiplied by its `factors`
  // entry, and one whose entry is 0 had no label and stays as it is. Returns the statuses by learner.
  // Collective.
  std::vector<std::vector<StepStatus>> update(const std::vector<int>& indices,
                                              const std::vector<std::vector<double>>& losses,
                                              const std::vector<double>& factors);
  void note_batch(StreamBatch batch) { stream_batch_ = batch; }
  void note_values(StepValues values) { account_.values = std::move(values); }

 private:
  class Steps;

  // An Account holds what the step that has begun has done so far.
  struct Account {
    std::vector<Fault> faults;  // indexed by member
    bool has_update = false;
    std::set<int> updated;  // These learners have had an update with labels.
    StepValues values;
  };

  ScriptState learner_settings();

  const Context& context_;
  Script script_;
  std::vector<std::unique_ptr<Dataset>> datasets_;
  std::vector<std::unique_ptr<ModuleLearner>> learners_;
  StreamBatch stream_batch_;
  Account account_;
};

Evaluation evaluation_of(const Script::Scores& scores);

}  // namespace lockstep
