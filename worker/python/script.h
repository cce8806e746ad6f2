#pragma once

#include <functional>
#include <map>
#include <variant>

#include "proto/layers.h"
#include "worker/core/model_spec.h"
#include "worker/core/stateful.h"
#include "worker/rank/requests.h"

namespace lockstep {

using NamedValues = std::vector<std::pair<std::string, std::variant<std::int64_t, double>>>;

// A ModuleSpec describes one learner of a Python script.
struct ModuleSpec {
  struct Parameter {
    std::vector<std::string> names;  // A tied parameter has several names.
    Tensors by_member;
  };

  std::string prefix;
  Configuration settings;  // Only the settings of the optimizer and the schedule are read.
  std::vector<Parameter> parameters;
  bool has_torch_optimizer;
  std::function<std::vector<ExternalTensor>(int member)> external;
};

// A ScriptState is state that Python encodes and restores.
struct ScriptState : Stateful {
  std::function<StateDict()> save;
  std::function<void(const StateDict&)> load;
  bool must_agree = false;

  StateDict state_dict() const override { return save(); }
  void load_state_dict(const StateDict& state) override { load(state); }
  bool is_replicated() const override { return must_agree; }
};

// A Script is what the engine needs of the Python that runs the model. python/lockstep/_rank/training.py
// fills it in.
struct Script {
  struct Data {
    std::int64_t size;
    std::string fingerprint;
    std::string contents;
  };
  // A StepEnd holds what the ranks have agreed on between two steps.
  struct StepEnd {
    ControlFlags flags;
    bool ends_run;
  };
  // A member's Scores are ranked by the metric that `main` names, if there is one.
  struct Scores {
    NamedValues values;
    std::string main;
  };

  std::vector<ModuleSpec> modules;
  std::map<std::string, ScriptState> states;
  bool has_metrics = false;

  // Returns the training data, and then any evaluation data. With `same_samples`, it also compares the
  // samples with those that the run has read.
  std::function<std::vector<Data>(bool same_samples)> describe_data;
  std::function<StepEnd(ControlFlags local)> end_step;
  // Puts the Python state back to the end of the last step, or throws the reason why it can't.
  std::function<void()> undo_step;
  std::function<std::optional<std::vector<Scores>>(std::int64_t samples, bool is_trial)> evaluate;
};

}  // namespace lockstep
