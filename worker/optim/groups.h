#pragma once

#include "worker/optim/rules.h"
#include "worker/parallel/parameter_store.h"

namespace lockstep {

// One optimizer, with all that the configuration says about it.
struct RuleSettings {
  Rule kernel;
  std::vector<std::string> state;  // as in UpdateRule
  std::vector<Hyper> hypers;       // by member
  std::function<PerTensorUpdate(const WholeTensors&)> make_per_tensor_update;
  std::string for_the_rest;  // as in OptimizerEntry
};

// One entry of param_groups. Numbers are by member.
struct GroupSettings {
  std::vector<std::string> match;
  std::vector<double> lr_scale;
  std::vector<double> weight_decay;
  std::string optimizer;  // empty for the run's
};

struct OptimizerSettings {
  std::string optimizer;
  std::map<std::string, RuleSettings> rules;  // of every optimizer that may be in use
  std::vector<GroupSettings> groups;
  std::vector<double> layer_decay;    // by member
  std::vector<std::string> no_decay;  // patterns of parameters
  LossScale first_loss_scale;
};

// Parameters that are updated alike.
struct ParameterGroup {
  std::string optimizer;
  std::vector<Hyper> hypers;  // by member
  std::vector<std::size_t> slots;
  std::string name;  // for the log: "group 2, layer 5"; empty for the run's own
};

// Every trained parameter is in one group. Throws bad input for a pattern or an entry that takes none.
std::vector<ParameterGroup> group_parameters(const ModelSpec& model, const ParameterStore& store,
                                             const OptimizerSettings& settings);

// The trained parameters that match those patterns.
std::set<std::string> without_decay(const ParameterStore& store, const std::vector<std::string>& no_decay);

// "group 2: adamw for 1290 weights in 2 tensors from fc.weight; rate x 10, weight decay 0.1".
std::string describe_group(const ParameterGroup& group, const ParameterStore& store,
                           const std::vector<std::string>& no_decay);

}  // namespace lockstep
